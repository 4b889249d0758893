"""`Architecture`, a family's mapping from GGUF, and the config readers that most families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.rotary import rope_parameters, rotary_base
from vllm_backend_models.gguf.settings import FULL, KV_HEADS, SLIDING, Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import OUTER


@dataclass(frozen=True)
class Architecture:
    """Maps one of llama.cpp's architectures back to the checkpoints that it is converted from."""

    classes: Mapping[str, str]
    """Transformers' class for each model type that converts to it. The first is the default."""
    names: Mapping[str, str]
    """The checkpoint's name for each module or bare parameter that a layer may have in the file."""
    config: Callable[[ModelSettings], Config]
    restore: Callable[[Parameters, ModelSettings], None] = lambda *_: None
    """Undoes the converter's changes to the tensors."""
    outer_names: Mapping[str, str] = field(default_factory=lambda: OUTER)
    """Like `names`, for what lies outside the layers."""
    saved_as: Mapping[str, str] = field(default_factory=dict)
    """Maps parts of transformers' parameter names to what checkpoints have in their place."""
    transposed_experts: bool = False
    """Whether transformers holds each expert's weight as [inputs, outputs]."""
    overflows_float16: bool = False
    layers: str = "model.layers"
    """The checkpoint's name for the list of layers."""
    is_encoder: bool = False
    """Whether each token sees the whole text."""
    dropped: tuple[str, ...] = ()
    """The starts of the names of transformers' parameters that the converter leaves out."""
    variant: Callable[[GgufModel], "Architecture | None"] = lambda _: None
    """Gives another mapping for some of the architecture's files, such as its rerankers."""
    adopt: Callable[[Config], Config] = lambda config: config
    """Turns the text's config in an original into one for `classes`."""
    restore_adapter: Callable[[Parameters, Any], None] = lambda *_: None
    """Like `restore`, for a LoRA adapter. Its file has no settings, so this takes the config."""

    @property
    def table(self) -> str:
        return self.outer_names["token_embd"]


def layer_count(settings: ModelSettings) -> int:
    """Counts the decoder layers, without the trailing multi-token prediction blocks."""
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
    modules = (module, "attn_qkv") if module in ("attn_q", "attn_k", "attn_v") else (module,)
    endings = tuple(f".{each}.bias" for each in modules)
    return any(name.endswith(endings) for name in settings.model.tensors)


def expert_counts(settings: ModelSettings, key: str) -> Config:
    count = settings.size("expert_count")
    return {key: count, "num_experts_per_tok": settings.at_most(count, "expert_used_count")}


def without_window(settings: ModelSettings) -> Config:
    """Assumes no sliding window, where the converter drops it and few published models have one."""
    settings.assume("attention has no sliding window")
    return {"sliding_window": None}


def window_config(settings: ModelSettings, period: int) -> Config:
    """Reads the window and `layer_types`. By default, each `period`-th layer has full attention."""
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
    """Gives `rope_parameters` for each layer type. The sliding layers' rotary is never scaled."""
    base = rotary_base(settings, "_swa", sliding_base)
    return {"rope_parameters": {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": base}}}
