"""LFM2, most of whose layers have a short convolution in the place of attention."""

from vllm_backend_plugin.weights.sources.gguf.architectures.common import (
    ATTENTION,
    FULL,
    KV_HEADS,
    TABLES,
    Architecture,
    Config,
    Shapes,
    attention_shapes,
    head_size_of,
    layer_count,
    mlp_names,
    mlp_shapes,
    norm_shapes,
    usual_config,
)
from vllm_backend_plugin.weights.sources.gguf.architectures.recurrent import restore_convolutions
from vllm_backend_plugin.weights.sources.gguf.settings import ModelSettings

_PARTS, _FINAL_NORM = ("w1", "w3", "w2"), "model.embedding_norm"
_NORMS = {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"}
_HEAD_NORMS = {f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in "qk"}
_NAMES = {
    **_NORMS,
    **ATTENTION,
    **_HEAD_NORMS,
    **mlp_names("feed_forward", parts=_PARTS),
    **{f"shortconv.{x}": f"conv.{x}" for x in ("conv", "in_proj", "out_proj")},
    "attn_output": "self_attn.out_proj",
}


def _config(settings: ModelSettings) -> Config:
    kv_heads = settings.by_layer(KV_HEADS, layer_count(settings))
    config = usual_config(settings, settings.shared_size(KV_HEADS, kv_heads))
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {
        "layer_types": [FULL if count else "conv" for count in kv_heads],
        "conv_L_cache": settings.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
        **dict.fromkeys(["block_dim", "conv_dim"], config["hidden_size"]),
    }


def _inner_size(config: Config) -> int:
    """A published config gives a size from which the real one is derived."""
    if not config["block_auto_adjust_ff_dim"]:
        return config["intermediate_size"]
    size = int(2 * config["intermediate_size"] // 3 * config["block_ffn_dim_multiplier"])
    return size + -size % config["block_multiple_of"]


def _shapes(config: Config, index: int) -> Shapes:
    width = config["hidden_size"]
    if config["layer_types"][index] == FULL:
        mixer = attention_shapes(config) | dict.fromkeys(
            _HEAD_NORMS.values(), (head_size_of(config),)
        )
        mixer["self_attn.out_proj"] = mixer.pop("self_attn.o_proj")
    else:
        mixer = {"conv.in_proj": (3 * width, width), "conv.out_proj": (width, width)}
        mixer["conv.conv"] = width, 1, config["conv_L_cache"]
    mlp = mlp_shapes(config, "feed_forward", _inner_size(config), _PARTS)
    return norm_shapes(config, *_NORMS.values()) | mixer | mlp


ARCHITECTURES = {
    "lfm2": Architecture(
        {"lfm2": "Lfm2ForCausalLM"},
        _NAMES,
        _config,
        _shapes,
        lambda parameters, _: restore_convolutions(parameters, "conv"),
        TABLES | {"token_embd_norm": _FINAL_NORM},
        lambda config: norm_shapes(config, _FINAL_NORM),
    )
}
