"""Small random checkpoints that see images, and transformers' processors for them."""

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from support.checkpoints import TINY, VOCABULARY, random_values, save_tokenizer
from support.families import DELTA_NET, GEMMA4

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def picture(width, height):
    generator = torch.Generator().manual_seed(width)
    pixels = torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=generator)
    return Image.fromarray(pixels.numpy())


def _tokenizer(folder, *marks):
    save_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": list(marks)})
    return tokenizer, tokenizer.convert_tokens_to_ids(list(marks))


def _save(folder, config, processor):
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        shape = parameter.flatten(1).shape if parameter.ndim > 2 else parameter.shape
        parameter.data = random_values(name, shape).view_as(parameter) + name.endswith("gate")
        parameter.data = parameter.data.bfloat16().float()
    for name, buffer in model.named_buffers():  # Gemma4's training sets these.
        if name.endswith(("put_min", "put_max")):
            buffer.fill_(2 if name.endswith("max") else -2)
        elif name.endswith(("std_bias", "std_scale", "layer_scalar")):
            buffer.copy_(random_values("weight", buffer.shape))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if config.model_type in ("gemma3", "llava"):  # The published ones have these longer names.
        tensors = load_file(file := folder / "model.safetensors")
        longer = "vision_tower.", "vision_tower.vision_model."
        save_file({name.replace(*longer): tensor for name, tensor in tensors.items()}, file)
    return model, processor


def save_mllama(folder):
    tokenizer, (image,) = _tokenizer(folder, "<|image|>")
    vision = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "attention_heads": 2,
        "num_hidden_layers": 3,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0, 2],
        "vision_output_dim": 96,
        "image_size": 42,
    }
    text = TINY | {"num_hidden_layers": 5, "cross_attention_layers": [1, 3]}
    config = AutoConfig.for_model(
        "mllama", text_config=text, vision_config=vision, image_token_index=image
    )
    images = transformers.MllamaImageProcessor(size={"height": 42, "width": 42})
    return _save(folder, config, transformers.MllamaProcessor(images, tokenizer))


_QWEN_MARKS = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
_SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 56, "patch_size": 7}


def _save_qwen(folder, model_type, text, vision, processor, videos, patch=14):
    tokenizer, ids = _tokenizer(folder, *_QWEN_MARKS)
    roles = (f"{role}_token_id" for role in ("vision_start", "vision_end", "image", "video"))
    config = AutoConfig.for_model(
        model_type,
        text_config=TINY | {"vocab_size": VOCABULARY + 4} | text,
        vision_config={"depth": 2, "hidden_size": 64, "num_heads": 2} | vision,
        **dict(zip(roles, ids, strict=True)),
    )
    sizes = {"size": {"shortest_edge": 56 * 56, "longest_edge": 168 * 168}, "patch_size": patch}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    return _save(folder, config, processor(images, tokenizer, videos(**sizes)))


def _sections(*counts, **options):
    rope = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": list(counts)}
    return {"rope_parameters": rope | options}


_QWEN2 = transformers.Qwen2VLVideoProcessor
_QWEN3 = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor, 16
_MERGED = {"intermediate_size": 96, "out_hidden_size": 128}


def save_qwen2_vl(folder, **sizes):
    vision = {"embed_dim": 64, "hidden_size": 128} | sizes
    processor = transformers.Qwen2VLProcessor
    return _save_qwen(folder, "qwen2_vl", _sections(4, 6, 6), vision, processor, _QWEN2)


def save_qwen2_5_vl(folder, **sizes):
    vision = _MERGED | {"window_size": 56, "fullatt_block_indexes": [1]} | sizes
    processor = transformers.Qwen2_5_VLProcessor
    return _save_qwen(folder, "qwen2_5_vl", _sections(4, 6, 6), vision, processor, _QWEN2)


def save_qwen3_vl(folder, **sizes):
    text = _sections(8, 4, 4, mrope_interleaved=True) | {"head_dim": 32}
    vision = _MERGED | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 36}
    return _save_qwen(folder, "qwen3_vl", text, vision | sizes, *_QWEN3)


def save_qwen3_vl_moe(folder):
    text = _sections(8, 4, 4, mrope_interleaved=True) | {"head_dim": 32}
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    vision = _MERGED | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 36}
    saved = _save_qwen(folder, "qwen3_vl_moe", text, vision, *_QWEN3)
    tensors = load_file(file := folder / "model.safetensors")
    # The published experts have their inputs first, and vLLM reads them only so.
    save_file(
        tensors | {x: y.mT.contiguous() for x, y in tensors.items() if ".experts." in x}, file
    )
    return saved


def save_qwen3_5(folder):
    text = _sections(3, 3, 2, mrope_interleaved=True, partial_rotary_factor=0.5) | DELTA_NET
    text["layer_types"] = text["layer_types"][:3]
    del text["layers"]
    vision = _MERGED | {"num_position_embeddings": 36}
    return _save_qwen(folder, "qwen3_5", text, vision, *_QWEN3)


def _with_roles(folder, **marks):
    save_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=marks)
    return tokenizer, {role: tokenizer.convert_tokens_to_ids(mark) for role, mark in marks.items()}


def save_gemma3(folder):
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer, ids = _with_roles(folder, **marks, image_token="<image_soft_token>")
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up.
    text = {"vocab_size": VOCABULARY + 7, "head_dim": 32, "sliding_window": 20}
    text["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    config = AutoConfig.for_model(
        "gemma3",
        text_config=TINY | text,
        vision_config=_SIGLIP | {"vision_use_head": False},
        mm_tokens_per_image=16,
        **{f"{role}_index": token for role, token in ids.items()},
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    return _save(
        folder, config, transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)
    )


def save_gemma4(folder, small=False, **sizes):
    """The small ones hear too, clip their linears, and keep an image's tokens causal."""
    roles = {"boi": "<|image>", "eoi": "<image|>", "boa": "<|audio>", "eoa": "<audio|>"}
    roles |= {"image": "<|image|>", "audio": "<|audio|>", "video": "<|video|>"}
    tokenizer, ids = _with_roles(folder, **{f"{role}_token": each for role, each in roles.items()})
    ids = {f"{role}_index" if "eoa" in role else f"{role}_id": each for role, each in ids.items()}
    rows = VOCABULARY + 12
    text = GEMMA4 | {"vocab_size": rows, "vocab_size_per_layer_input": rows, "sliding_window": 20}
    text["layer_types"] = ["full_attention", "sliding_attention", "full_attention"]
    text["hidden_size_per_layer_input"] = 32 if small else 0
    text["use_bidirectional_attention"] = None if small else "vision"
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 256}
    vision |= {"patch_size": 4, "default_output_length": 70}
    vision |= {"use_clipped_linears": small, "standardize": not small} | sizes
    audio = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    audio |= {"subsampling_conv_channels": [128, 8], "output_proj_dims": 48}
    config = AutoConfig.for_model(
        "gemma4",
        text_config=TINY | text,
        vision_config=vision,
        audio_config=audio if small else None,
        **ids,
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        tokenizer,
        transformers.Gemma4VideoProcessor(patch_size=4),
        image_seq_length=70,
        audio_seq_length=75,
    )
    return _save(folder, config, processor)


def save_mistral3(folder, **sizes):
    tokenizer, (image, *_) = _tokenizer(folder, "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    config = AutoConfig.for_model(
        "mistral3",
        text_config=TINY | {"model_type": "mistral", "vocab_size": VOCABULARY + 3},
        vision_config=_SIGLIP
        | {"model_type": "pixtral", "image_size": 112, "patch_size": 14}
        | sizes,
        image_token_index=image,
    )
    images = transformers.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14)
    processor = transformers.PixtralProcessor(images, tokenizer, 14, spatial_merge_size=2)
    return _save(folder, config, processor)


def save_llava(folder):
    """No family describes it."""
    tokenizer, (image,) = _tokenizer(folder, "<image>")
    config = AutoConfig.for_model(
        "llava",
        text_config=TINY | {"model_type": "llama", "vocab_size": VOCABULARY + 1},
        vision_config=_SIGLIP | {"model_type": "clip_vision_model", "patch_size": 14},
        image_token_index=image,
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return _save(folder, config, transformers.LlavaProcessor(images, tokenizer, 14, **options))


_QWEN = "<|vision_start|><|image_pad|><|vision_end|>"
# For each family, what saves a checkpoint, and what stands for an image in its prompts.
KINDS = {
    "Qwen2-VL": (save_qwen2_vl, _QWEN),
    "Mllama": (save_mllama, "<|image|>"),
    "Qwen2.5-VL": (save_qwen2_5_vl, _QWEN),
    "Qwen3-VL": (save_qwen3_vl, _QWEN),
    "Qwen3.5 with images": (save_qwen3_5, _QWEN),
    "Gemma3 with images": (save_gemma3, "<start_of_image>"),
    "Gemma4 with images": (save_gemma4, "<|image|>"),
    "Mistral 3": (save_mistral3, "[IMG]"),
    "LLaVA": (save_llava, "<image>"),
}
