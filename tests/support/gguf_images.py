"""The tiny image models that the files in fixtures/gguf-images were made from.

Their weights lie on Q8_0's grid, which every float type holds too, so each file is exact. What
the converter drops has the values of the published models.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from support.gguf_models import ORIGINALS, checkpoint_of

FIXTURES = Path(__file__).parents[1] / "fixtures" / "gguf-images"
_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_WIDTH = 32


@dataclass(frozen=True)
class ImageOriginal:
    model_type: str
    text: str
    """The entry of `ORIGINALS` that has its text's config."""
    vision: dict
    mark: str
    """What stands for an image in a prompt."""
    tokens: dict[str, str]
    """Its special tokens, by their roles in the config or the tokenizer."""
    make_processor: Callable
    text_options: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    def tokenizer(self):
        tokenizer = _characters() if self.model_type == "gemma4" else _bytes()
        tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *self.tokens.values()])
        if self.model_type == "gemma3":
            tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
        if self.model_type == "gemma4":
            bos = "<s>", tokenizer.token_to_id("<s>")
            tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [bos])
        template = (
            "{% for message in messages %}<s>{% for part in message['content'] %}"
            "{{ part['text'] if part['type'] == 'text' else '" + self.mark + "' }}"
            "{% endfor %}{% endfor %}"
        )
        return hf.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer,
            chat_template=template,
            extra_special_tokens={f"{role}_token": each for role, each in self.tokens.items()},
            **{"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"},
        )

    def processor(self):
        return self.make_processor(self.tokenizer())

    def config(self):
        tokenizer, original = self.tokenizer(), ORIGINALS[self.text]
        text = original.config().to_dict() if self.model_type == "mistral3" else {}
        text |= {"hidden_size": _WIDTH, "num_hidden_layers": 2, "intermediate_size": 64}
        text |= {"num_attention_heads": 2, "num_key_value_heads": 2} | original.options
        text |= {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
        text |= {
            f"{x}_token_id": getattr(tokenizer, f"{x}_token_id") for x in ("bos", "eos", "pad")
        }
        if "vocab_size_per_layer_input" in text:
            text["vocab_size_per_layer_input"] = len(tokenizer)
        ending = "index" if self.model_type in ("gemma3", "mistral3") else "id"
        ids = tokenizer.get_vocab()
        config = hf.AutoConfig.for_model(
            self.model_type,
            text_config=text | self.text_options,
            vision_config={"hidden_size": 32, "intermediate_size": 64} | self.vision,
            **{f"{role}_token_{ending}": ids[each] for role, each in self.tokens.items()},
            **self.options,
        )
        config.tie_word_embeddings = getattr(config.text_config, "tie_word_embeddings", False)
        return config

    def model(self):
        make = hf.AutoModelForImageTextToText.from_config
        model = make(self.config(), attn_implementation="eager").eval()
        for name, parameter in checkpoint_of(model).items():
            parameter.data = _values(name, parameter.shape)
        return model


def _values(name, shape):
    random = np.random.RandomState(zlib.crc32(name.encode()))  # Its stream never changes.
    if name.endswith(("put_min", "put_max")):
        return torch.tensor(random.randint(96, 160) / (64 if name.endswith("max") else -64))
    if len(shape) == 1:
        noise = random.randint(-32, 33, shape) / 64
        # Gemma4's encoder does not scale its scores, so its heads' norms must.
        gain = 0.5 if "vision" in name and name.endswith(("q_norm.weight", "k_norm.weight")) else 1
        return gain * torch.tensor(noise + name.endswith(("weight", "scale", "scalar"))).float()
    levels = random.randint(-64, 65, shape)
    levels[..., ::32] = random.choice([-127, 127], levels[..., ::32].shape)
    inputs = math.prod(shape[1:]) if "patch" in name and "table" not in name else shape[-1]
    return torch.tensor(levels * 2.0 ** round(np.log2(0.025 / inputs**0.5))).float()


def _bytes():
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "is"]
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(alphabet)}, [("i", "s")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _characters():
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "i", "s", "is"]
    ids = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, [("i", "s")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _smolvlm(tokenizer):
    images = hf.Idefics3ImageProcessor(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    return hf.Idefics3Processor(images, tokenizer, image_seq_len=16)


def _gemma3(tokenizer):
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32}, image_seq_length=16)
    return hf.Gemma3Processor(images, tokenizer, image_seq_length=16)


def _gemma4(tokenizer):
    images, videos = hf.Gemma4ImageProcessor(patch_size=4), hf.Gemma4VideoProcessor(patch_size=4)
    return hf.Gemma4Processor(hf.Gemma4AudioFeatureExtractor(), images, tokenizer, videos)


def _mistral3(tokenizer):
    images = hf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=4)
    return hf.PixtralProcessor(images, tokenizer, 4, spatial_merge_size=2)


def _qwen2(processor):
    sizes = {"size": {"shortest_edge": 3136, "longest_edge": 12_845_056}, "patch_size": 7}
    images, videos = hf.Qwen2VLImageProcessor(**sizes), hf.Qwen2VLVideoProcessor(**sizes)
    return lambda tokenizer: processor(images, tokenizer, videos)


def _qwen3(tokenizer):
    size = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
    images = hf.Qwen2VLImageProcessor(size=size, patch_size=8, **_HALF)
    return hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(patch_size=8))


def _sections(*counts, **options):
    rope = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": list(counts)}
    return {"rope_parameters": rope | options}


_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_TILES = {f"tile_{i}_{j}": f"<row_{i}_col_{j}>" for i in (1, 2) for j in (1, 2)}
_GEMMA4 = (
    "<|image|>",
    {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"}
    | {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"},
    _gemma4,
)
_GEMMA4_VISION = _LAYERS | {"num_key_value_heads": 2, "position_embedding_size": 96}
_GEMMA4_AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA4_AUDIO |= {"subsampling_conv_channels": [128, 2], "output_proj_dims": 16}
_QWEN = (
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    | {"image": "<|image_pad|>", "video": "<|video_pad|>"},
)
# The converter knows a projector's linear of index 2 only in an encoder of 3 layers or more.
_QWEN2_VISION = {"depth": 3, "num_heads": 2, "patch_size": 7}
_QWEN3_VISION = {"depth": 2, "num_heads": 2, "patch_size": 8, "out_hidden_size": _WIDTH}
_QWEN3_VISION |= {"num_position_embeddings": 36, "deepstack_visual_indexes": []}
_QWEN3_TEXT = _sections(4, 2, 2, mrope_interleaved=True)
_PIXTRAL = _LAYERS | {"model_type": "pixtral", "image_size": 64, "num_hidden_layers": 3}
_MISTRAL = (
    "[IMG]",
    {"image": "[IMG]", "image_break": "[IMG_BREAK]", "image_end": "[IMG_END]"},
    _mistral3,
)

IMAGE_ORIGINALS = {
    "smolvlm": ImageOriginal(
        "idefics3",
        "olmo2",  # That has no options.
        _LAYERS | {"image_size": 32},
        "<image>",
        {"image": "<image>", "fake": "<fake_token_around_image>", "whole": "<global-img>"}
        | {"end": "<end_of_utterance>", **_TILES},
        _smolvlm,
        {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]},
    ),
    "gemma3": ImageOriginal(
        "gemma3",
        "gemma3",
        # As in the published one, Q8_0's blocks do not divide the MLP's width.
        _LAYERS | {"image_size": 32, "intermediate_size": 48, "vision_use_head": False},
        "<start_of_image>",
        {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
        _gemma3,
        options={"mm_tokens_per_image": 16},
    ),
    "gemma4": ImageOriginal(
        "gemma4",
        "gemma4-moe",
        _GEMMA4_VISION | {"hidden_size": 64, "head_dim": 32, "standardize": True},
        *_GEMMA4,
        {"use_bidirectional_attention": "vision", "sliding_window": 300},
    ),
    "gemma4-small": ImageOriginal(
        "gemma4",
        "gemma4",
        _GEMMA4_VISION | {"head_dim": 16, "use_clipped_linears": True},
        *_GEMMA4,
        options={"audio_config": _GEMMA4_AUDIO},
    ),
    "mistral3": ImageOriginal(
        "mistral3",
        "ministral3",
        _PIXTRAL | {"hidden_act": "silu"},
        *_MISTRAL,
        {"max_position_embeddings": 256},
    ),
    "mistral-small": ImageOriginal(
        "mistral3",
        "mistral",
        _PIXTRAL,
        *_MISTRAL,
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}},
        {"multimodal_projector_bias": True},
    ),
    "qwen2-vl": ImageOriginal(
        "qwen2_vl",
        "qwen2",
        _QWEN2_VISION | {"embed_dim": 32, "mlp_ratio": 2},
        *_QWEN,
        _qwen2(hf.Qwen2VLProcessor),
        _sections(2, 3, 3),
    ),
    "qwen2.5-vl": ImageOriginal(
        "qwen2_5_vl",
        "qwen2",
        _QWEN2_VISION
        | {"out_hidden_size": _WIDTH, "fullatt_block_indexes": [1], "intermediate_size": 44},
        *_QWEN,
        _qwen2(hf.Qwen2_5_VLProcessor),
        _sections(2, 3, 3),
    ),
    "qwen3-vl": ImageOriginal(
        "qwen3_vl",
        "qwen3",
        _QWEN3_VISION | {"deepstack_visual_indexes": [1]},
        *_QWEN,
        _qwen3,
        _QWEN3_TEXT,
    ),
    "qwen3-vl-moe": ImageOriginal(
        "qwen3_vl_moe",
        "qwen3-moe",
        _QWEN3_VISION | {"deepstack_visual_indexes": [0]},
        *_QWEN,
        _qwen3,
        _QWEN3_TEXT | {"moe_intermediate_size": 96, "num_experts": 3},
    ),
    "qwen3.5": ImageOriginal(
        "qwen3_5",
        "qwen3.5",
        _QWEN3_VISION,
        *_QWEN,
        _qwen3,
        _sections(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5),
    ),
    "qwen3.5-moe": ImageOriginal(
        "qwen3_5_moe",
        "qwen3.5-moe",
        _QWEN3_VISION,
        *_QWEN,
        _qwen3,
        _sections(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5)
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    ),
}


def text_file(name, kind="Q8_0"):
    return FIXTURES / name / f"{name}-{kind}.gguf"


def projector_file(name, kind="Q8_0"):
    return FIXTURES / name / f"mmproj-{name}-{kind}.gguf"
