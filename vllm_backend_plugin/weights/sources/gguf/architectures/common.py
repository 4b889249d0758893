"""What describes an architecture, and the names, settings and shapes that most of them share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_backend_plugin.weights.sources.gguf.parameters import Parameters, Shape
from vllm_backend_plugin.weights.sources.gguf.rotary import rope_parameters, rotary_base
from vllm_backend_plugin.weights.sources.gguf.settings import ModelSettings

Config = dict[str, Any]
Shapes = dict[str, Shape]

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
FULL, SLIDING = "full_attention", "sliding_attention"
KV_HEADS = "attention.head_count_kv"
PROJECTIONS = "gate_proj", "up_proj", "down_proj"


def mlp_names(path: str, ending: str = "", parts: tuple[str, ...] = PROJECTIONS) -> dict[str, str]:
    stored = (f"ffn_{part}{ending}" for part in ("gate", "up", "down"))
    return {name: f"{path}.{part}" for name, part in zip(stored, parts, strict=True)}


TABLES = {"token_embd": EMBEDDING, "output": HEAD}
OUTER = TABLES | {"output_norm": "model.norm"}
ATTENTION = {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"} | {
    "attn_output": "self_attn.o_proj"
}
HEAD_NORMS = {f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"}
NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
# Newer architectures have this name for the norm before the feed-forward.
NEWER_NORMS = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
MLP = mlp_names("mlp")
EXPERTS = mlp_names("mlp.experts", "_exps") | {
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_gate_inp": "mlp.gate",
}


@dataclass(frozen=True)
class Architecture:
    classes: Mapping[str, str]
    """The model class of each model type that converts to it. The first type is the default."""
    names: Mapping[str, str]
    """The original's name for each module or bare parameter that a layer may have in the file."""
    config: Callable[[ModelSettings], Config]
    layer_shapes: Callable[[Config, int], Shapes]
    """Lists what the layer of this index has in the original, with its experts in stacks."""
    restore: Callable[[Parameters, ModelSettings], None] = lambda *_: None
    """Undoes the converter's changes to the tensors."""
    outer_names: Mapping[str, str] = field(default_factory=lambda: OUTER)
    outer_shapes: Callable[[Config], Shapes] = lambda config: norm_shapes(config, "model.norm")
    overflows_float16: bool = False


def layer_count(settings: ModelSettings) -> int:
    """Leaves out the last blocks if they only draft further tokens."""
    blocks, drafting = settings.size("block_count"), settings.take("nextn_predict_layers", int, 0)
    if drafting >= blocks:
        raise settings.refusal("nextn_predict_layers")
    return blocks - drafting


def base_config(settings: ModelSettings) -> Config:
    return {
        "hidden_size": settings.size("embedding_length"),
        "num_hidden_layers": layer_count(settings),
        "num_attention_heads": settings.size("attention.head_count"),
        "rms_norm_eps": settings.above(0, "attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": settings.size("context_length"),
    }


def attention_config(settings: ModelSettings, kv_heads: int | None = None) -> Config:
    config = base_config(settings)
    heads = config["num_attention_heads"]
    head_size = settings.size("attention.key_length", config["hidden_size"] // heads)
    if heads % (kv_heads := kv_heads or settings.size(KV_HEADS, heads)):
        raise settings.invalid(KV_HEADS, f"a divisor of the {heads} heads")
    return config | {
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "rope_parameters": rope_parameters(settings, head_size),
    }


def usual_config(settings: ModelSettings, kv_heads: int | None = None) -> Config:
    """Gives the config of a model whose layers all have a feed-forward of one size."""
    inner = settings.size("feed_forward_length")
    return attention_config(settings, kv_heads) | {"intermediate_size": inner}


def has_bias(settings: ModelSettings, module: str) -> bool:
    return any(name.endswith(f".{module}.bias") for name in settings.model.tensors)


def expert_counts(settings: ModelSettings, key: str) -> Config:
    count = settings.size("expert_count")
    return {key: count, "num_experts_per_tok": settings.at_most(count, "expert_used_count")}


def without_window(settings: ModelSettings) -> Config:
    """For a family whose window the converter drops. Few of its published models have one."""
    settings.assume("attention has no sliding window")
    return {"sliding_window": None}


def window_config(settings: ModelSettings, period: int) -> Config:
    """Unless the file lists its sliding layers, the last of each `period` sees everything."""
    layers, key = layer_count(settings), "attention.sliding_window_pattern"
    window = settings.take("attention.sliding_window", int, 0)
    if settings.is_list(key):
        slides = settings.by_layer(key, layers)
    else:
        if window and not settings.has(key):
            settings.assume(f"one layer in {period} sees the whole context")
        period = settings.size(key, period)
        slides = [(index + 1) % period for index in range(layers)]
    kinds = [SLIDING if window and each else FULL for each in slides]
    return {"sliding_window": window or None, "layer_types": kinds}


def rotary_by_kind(settings: ModelSettings, full: Config, sliding_base: float) -> Config:
    """Sliding layers have a rotary of their own, which is never scaled."""
    base = rotary_base(settings, "_swa", sliding_base)
    return {"rope_parameters": {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": base}}}


def head_size_of(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def norm_shapes(config: Config, *names: str) -> Shapes:
    return dict.fromkeys(names, (config["hidden_size"],))


def attention_shapes(config: Config, head_norms: bool = False) -> Shapes:
    width, heads, size = config["hidden_size"], config["num_attention_heads"], head_size_of(config)
    keys = (config.get("num_key_value_heads") or heads) * size
    return {
        "self_attn.q_proj": (heads * size, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, heads * size),
        **dict.fromkeys(HEAD_NORMS.values() if head_norms else (), (size,)),
    }


def mlp_shapes(
    config: Config, path: str = "mlp", inner: int = 0, parts: tuple[str, ...] = PROJECTIONS
) -> Shapes:
    """With only two `parts`, the first is the gate and the up projection in one."""
    width, inner = config["hidden_size"], inner or config["intermediate_size"]
    *first, last = (f"{path}.{part}" for part in parts)
    return {**dict.fromkeys(first, (2 * inner // len(first), width)), last: (width, inner)}


def expert_shapes(
    config: Config,
    count: int,
    inner: int = 0,
    path: str = "mlp.experts",
    router: str = "mlp.gate",
    parts: tuple[str, ...] = PROJECTIONS,
) -> Shapes:
    each = mlp_shapes(config, path, inner, parts).items()
    return {router: (count, config["hidden_size"])} | {name: (count, *x) for name, x in each}


def usual_shapes(config: Config, _: int = 0) -> Shapes:
    return norm_shapes(config, *NORMS.values()) | attention_shapes(config) | mlp_shapes(config)
