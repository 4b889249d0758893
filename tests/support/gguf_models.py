"""The tiny models that the files in fixtures/gguf were made from, and an oracle for any Llama's.

Their weights lie on the grid of the type that stores them, so a file holds its original exactly.
"""

import copy
import math
import re
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.checkpoints import LLAMA3_ROTARY, YARN
from vllm_backend_models.gguf.model import open_model
from vllm_backend_ops.formats.grouped_rows import HEADER_BYTES, Layout, decode
from vllm_backend_plugin.weights.sources.files import open_shard
from vllm_backend_plugin.weights.sources.gguf.config import own_config

FIXTURES = Path(__file__).parents[1] / "fixtures" / "gguf"
TOKENS = 400
TEXTS = [
    "The quick brown fox doesn't jump; I'LL say it's 1234567 or 3.14, and so on.",
    "def f(x):\n\tif x>=10:\r\n        return camelCase/HTTPServer  # ok\n\n\n   ",
    " a leading space,   and a run of them",
    "Привет, мир! 你好，世界。こんにちは 안녕 مرحبا नमस्ते cafe\u0301 🦙🚀",  # noqa: RUF001
    "<|im_start|>user\nHi <think> there<|im_end|>\n <|im_start|> and<|end|>so",
]
CHAT = [{"role": "user", "content": "Hello there"}]

_SIZES = {
    "vocab_size": TOKENS + 3,  # The converter pads the vocabulary to this.
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10_000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
}
_NTK_ALPHA = {"rope_type": "dynamic", "rope_theta": 10_000.0, "alpha": 1000.0, "factor": 1.0}
_TIED, _NARROW = {"tie_word_embeddings": True}, {"hidden_size": 32, "head_dim": 16}
_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 64, **_NARROW}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
# A hybrid has both kinds of layer on each of two stages.
_GRANITE4 = {
    "num_hidden_layers": 4,
    "layer_types": ["mamba", "attention"] * 2,
    "hidden_size": 32,
    "shared_intermediate_size": 64,
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    **_GRANITE,
    **_TIED,
}
_GROUPED = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
    "hidden_size": 32,
}
_LATENT = {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
_DELTA_NET = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "intermediate_size": 64,
    **_NARROW,
}
_QWEN_EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_GEMMA4 = {"sliding_window": 20, "global_head_dim": 32, "intermediate_size": 64, **_NARROW}
_ALTERNATING = ["sliding_attention", "full_attention"]
# The plugin keeps these in floats, so their inputs are not rounded.
_FLOAT_LINEARS = (
    "kv_b_proj",
    "shared_expert_gate",
    "per_layer_model_projection",
    "router.proj",
    "wg",
)


@dataclass(frozen=True)
class Original:
    model_type: str
    tokenizer: str
    """llama.cpp's name for its way of cutting words, or `sentencepiece`."""
    options: dict = field(default_factory=dict)

    def config(self):
        return AutoConfig.for_model(self.model_type, **copy.deepcopy(_SIZES | self.options))

    def model(self):
        model = AutoModelForCausalLM.from_config(self.config(), attn_implementation="eager").eval()
        for name, parameter in checkpoint_of(model).items():
            if self.model_type == "gpt_oss" and name.endswith("_proj"):  # They have inputs first.
                values = _values(name, parameter.mT.shape, [0, 1, 2, 3, 4], 6).mT.contiguous()
            else:
                values = _values(name, parameter.shape, [0, 1, 1, 2, 2, 3, 4, 5, 6, 7], 8)
            if "kv_b_proj" in name:  # The converter transposes the keys' part, which is square.
                keys = values.unflatten(0, (model.config.num_attention_heads, -1))[:, :32]
                keys.copy_(keys.mT.clone())
            parameter.data = values
        return model


def checkpoint_of(model):
    """Returns the parameters, and the buffers that are saved."""
    saved = model.state_dict().keys()
    return dict(model.named_parameters()) | {x: y for x, y in model.named_buffers() if x in saved}


ORIGINALS = {
    "llama": Original(
        "llama",
        "llama-bpe",
        {"rope_parameters": LLAMA3_ROTARY, "attention_bias": True, "mlp_bias": True}
        | _NARROW
        | _TIED,
    ),
    "mistral": Original(
        "mistral",
        "sentencepiece",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}}
        | {"sliding_window": None, "num_hidden_layers": 1, **_NARROW},
    ),
    "qwen2": Original("qwen2", "qwen2"),
    "qwen3": Original("qwen3", "tekken", {"rope_parameters": YARN} | _NARROW | _TIED),
    "qwen3-moe": Original(
        "qwen3_moe",
        "smollm",
        {"num_experts": 4, "moe_intermediate_size": 64, "norm_topk_prob": True}
        | _EXPERTS
        | {"intermediate_size": 96},
    ),
    "phi3": Original(
        "phi3",
        "sentencepiece",
        {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 32}
        | {"sliding_window": 33, **_TIED},
    ),
    "gemma2": Original(
        "gemma2",
        "sentencepiece",
        {"query_pre_attn_scalar": 16, "sliding_window": 20, **_NARROW}
        | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 4.0},
    ),
    "gpt-oss": Original(
        "gpt_oss",
        "gpt-4o",
        {"rope_parameters": YARN | {"truncate": False}, "sliding_window": 20}
        | {"num_local_experts": 4, **_EXPERTS},
    ),
    "mixtral": Original("mixtral", "sentencepiece", {"num_local_experts": 4, **_EXPERTS}),
    "ministral3": Original(
        "ministral3",
        "tekken",
        {
            "rope_parameters": YARN
            | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}
        }
        | _NARROW,
    ),
    "smollm3": Original("smollm3", "smaug-bpe", {"no_rope_layer_interval": 2}),
    "gemma3": Original(
        "gemma3_text",
        "sentencepiece",
        {"num_hidden_layers": 6, "query_pre_attn_scalar": 16, "sliding_window": 20, **_NARROW}
        | {
            "intermediate_size": 64,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 8.0},
            },
        },
    ),
    "gemma4": Original(
        "gemma4_text",
        "gemma4",
        {"num_hidden_layers": 4, "layer_types": _ALTERNATING * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": TOKENS + 3}
        | {"use_double_wide_mlp": True, "final_logit_softcapping": 4.0, **_GEMMA4},
    ),
    "gemma4-moe": Original(
        "gemma4_text",
        "gemma4",
        {"layer_types": _ALTERNATING, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 64, "hidden_size_per_layer_input": 0, **_GEMMA4},
    ),
    "granite": Original("granite", "dbrx", _GRANITE | _TIED),
    "granite-moe": Original(
        "granitemoe",
        "smollm",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
        | _GRANITE
        | _TIED,
    ),
    "granite4": Original(
        "granitemoehybrid",
        "dbrx",
        {"num_local_experts": 0, "num_experts_per_tok": 0}
        | {"position_embedding_type": "nope", **_GRANITE4},
    ),
    "granite4-moe": Original(
        "granitemoehybrid",
        "dbrx",
        {"num_local_experts": 4, "num_experts_per_tok": 2}
        | {"position_embedding_type": "nope", "mamba_n_groups": 2, "intermediate_size": 64}
        | _GRANITE4,
    ),
    "olmo2": Original("olmo2", "dbrx"),
    "olmo3": Original(
        "olmo3",
        "dbrx",
        {"layer_types": _ALTERNATING, "sliding_window": 20, **_TIED}
        | {
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
                "full_attention": YARN | {"attention_factor": 1 + 0.1 * math.log(YARN["factor"])},
            }
        },
    ),
    "glm4": Original("glm4", "glm4", _NARROW),
    "glm4-moe": Original(
        "glm4_moe",
        "glm4",
        {"num_hidden_layers": 3, "use_qk_norm": True, "attention_bias": True} | _GROUPED | _NARROW,
    ),
    "deepseek-v2": Original(
        "deepseek_v2",
        "deepseek-llm",
        {"q_lora_rank": None, "topk_method": "group_limited_greedy"} | _LATENT | _GROUPED,
    ),
    "deepseek-v3": Original("deepseek_v3", "deepseek-v3", {"q_lora_rank": 64} | _LATENT | _GROUPED),
    "lfm2": Original(
        "lfm2",
        "lfm2",
        {"num_hidden_layers": 4, "full_attn_idxs": [1, 3], "hidden_size": 32}
        | {"intermediate_size": 80, "block_multiple_of": 64},
    ),
    "qwen3-next": Original("qwen3_next", "qwen2", _DELTA_NET | _QWEN_EXPERTS),
    "qwen3.5": Original("qwen3_5_text", "qwen35", _DELTA_NET | _TIED),
    "qwen3.5-moe": Original("qwen3_5_moe_text", "qwen35", _DELTA_NET | _QWEN_EXPERTS),
    "hunyuan": Original(
        "hunyuan_v1_dense",
        "hunyuan-dense",
        {"rope_parameters": _NTK_ALPHA, "max_position_embeddings": 1 << 18} | _NARROW | _TIED,
    ),
    "hunyuan-moe": Original(
        "hunyuan_v1_moe",
        "hunyuan",
        {"num_experts": 4, "moe_topk": 2, "intermediate_size": 64} | _NARROW | _TIED,
    ),
}
# Its rows are as long as a k-quant's block, and each of its matrices gets another type.
EVERY_TYPE = Original(
    "llama",
    "gpt-2",
    {"hidden_size": 256, "head_dim": 16, "num_attention_heads": 2, "intermediate_size": 32} | _TIED,
)


def fixture(name):
    return min(
        x
        for x in FIXTURES.glob("*.gguf")
        if re.match(f"{re.escape(name)}-(Q4_0|F16|mixed)", x.name)
    )


def _values(name, shape, levels, peak):
    """Each 32 weights have one `peak`, which fixes the scale that a quantizer gives them."""
    random = np.random.RandomState(zlib.crc32(name.encode()))  # Its stream never changes.
    if len(shape) == 1 or name.endswith("bias"):
        noise = random.randint(-32, 33, shape) / 64
        return torch.tensor(
            noise + name.endswith(("weight", "scale", "scalar")), dtype=torch.float32
        )
    blocks = random.choice(levels, (shape.numel() // 32, 32))
    blocks[np.arange(len(blocks)), random.randint(32, size=len(blocks))] = peak
    signed = blocks * random.choice([-1, 1], blocks.shape)
    step = 2.0 ** round(np.log2(0.35 / shape[-1] ** 0.5))
    return torch.tensor(signed * step, dtype=torch.float32).view(shape)


def dequantized_llama(path, config):
    """Returns the transformers model, in float32, with the weights that `gguf` dequantizes."""
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight", ".bias"])]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            heads = values.split(config.head_dim)
            values = torch.cat([half for head in heads for half in (head[0::2], head[1::2])])
        parameter.data = values
    return model


def with_rounded_inputs(model):
    """Has each quantized linear round every 32 of its inputs to 255 levels, as the kernels do."""

    def rounded(x):
        groups = x.unflatten(-1, (-1, 32))
        step = groups.abs().amax(dim=-1, keepdim=True) / 127
        return ((groups / step).round() * step).flatten(-2)

    for name, layer in model.named_modules():
        has_experts = type(layer).__name__.endswith("Experts")
        if has_experts or (
            isinstance(layer, torch.nn.Linear) and not name.endswith(_FLOAT_LINEARS)
        ):
            layer.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0]), *inputs[1:]))
        if has_experts:
            layer._apply_gate = lambda x, exact=layer._apply_gate: rounded(exact(x))
    return model


def rewritten(source, out, settings=None, tensors=None):
    """Copies a file with the `gguf` package, changing some entries. None removes one."""
    reader, settings = gguf.GGUFReader(source), dict(settings or {})
    name = settings.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(out, name)
    for key, stored in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in settings:
            writer.add_key_value(key, stored.contents(), *stored.types)
    for key, value in settings.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    kept = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for key, tensor in (kept | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(key, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def stored_weights(path):
    """Yields what the plugin reads from a model, with each quantized matrix decoded."""
    for shard in map(open_shard, open_model(path).parts):
        names = shard.headers().keys()
        for name in (name for name in names if not name.endswith(".input_order")):
            tensor = shard.get_tensor(name)
            tensor = decoded(tensor) if tensor.dtype == torch.uint8 else tensor
            if (order := f"{name.rpartition('.')[0]}.input_order") in names:
                tensor = tensor[:, shard.get_tensor(order).argsort()]
            yield name.replace("qweight", "weight"), tensor


def decoded(rows):
    """Returns the float32 weights of the grouped format's rows, whose layouts may differ."""
    _, counts = rows[:, :HEADER_BYTES].unique_consecutive(dim=0, return_counts=True)
    runs = [(Layout.of(run[0]), run) for run in rows.split(counts.tolist())]
    return torch.cat([decode(layout, layout.body(run)) for layout, run in runs])


# Published checkpoints have other names for these than transformers has in memory.
RENAMED = {
    "mixtral": {
        ".mlp.": ".block_sparse_moe.",
        "gate_proj": "w1",
        "up_proj": "w3",
        "down_proj": "w2",
    },
    "granitemoe": {".router.": ".router.layer."},
    "granitemoehybrid": {".router.": ".router.layer."},
}


def weights_of(model):
    """Takes the stacks of experts apart."""
    weights = {}
    for name, parameter in checkpoint_of(model).items():
        experts, is_stack, own = name.partition(".experts.")
        if not is_stack:
            weights[name] = parameter.data
            continue
        is_gpt_oss, kind = (
            model.config.model_type == "gpt_oss",
            "bias" if "bias" in own else "weight",
        )
        for index, values in enumerate(parameter.data):
            values = values.t() if is_gpt_oss else values
            halves = (values[0::2], values[1::2]) if is_gpt_oss else values.chunk(2)
            parts = {"down": values} if "down" in own else {"gate": halves[0], "up": halves[1]}
            weights |= {f"{experts}.experts.{index}.{x}_proj.{kind}": parts[x] for x in parts}
    for old, new in RENAMED.get(model.config.model_type, {}).items():
        weights = {name.replace(old, new): values for name, values in weights.items()}
    return weights


def rebuilt_from_config(path, original):
    """Returns transformers' model of the file's config, with the original's weights."""
    config = own_config(open_model(path))
    config.pop("quantization_config", None)
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    rebuilt = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), **options).eval()
    rebuilt.load_state_dict(original.state_dict())
    return rebuilt


def options_and_oracle(original):
    """Every expert is used, since a rounding could otherwise tip a token to another."""
    options = {"dtype": "float32", "max_model_len": 256}
    own = original.options
    if (
        experts := own.get("n_routed_experts")
        or own.get("num_experts")
        or own.get("num_local_experts")
    ):
        every = {
            "num_experts_per_tok": experts,
            "top_k_experts": experts,
            "moe_topk": experts,
            "topk_group": own.get("n_group"),
        }
        options["hf_overrides"] = {key: count for key, count in every.items() if key in own}
        original = replace(original, options=own | options["hf_overrides"])
    return options, with_rounded_inputs(original.model())
