"""GLM-4, and GLM-4-MoE, which has DeepSeek-V3's experts."""

from vllm_backend_plugin.weights.sources.gguf.architectures.common import (
    ATTENTION,
    HEAD_NORMS,
    NEWER_NORMS,
    NORMS,
    Architecture,
    Config,
    Shapes,
    attention_shapes,
    has_bias,
    norm_shapes,
    usual_config,
)
from vllm_backend_plugin.weights.sources.gguf.architectures.deepseek import (
    FEED_FORWARD,
    experts_config,
    feed_forward_shapes,
)
from vllm_backend_plugin.weights.sources.gguf.architectures.phi3 import FUSED_MLP, fused_mlp_shapes
from vllm_backend_plugin.weights.sources.gguf.settings import ModelSettings

_FOUR_NORMS = NORMS | {
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
}


def _config(settings: ModelSettings) -> Config:
    config = usual_config(settings)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)  # The default is a half.
    return config | {"attention_bias": has_bias(settings, "attn_q")}


def _shapes(config: Config, _: int) -> Shapes:
    norms = norm_shapes(config, *_FOUR_NORMS.values())
    return norms | attention_shapes(config) | fused_mlp_shapes(config)


def _moe_config(settings: ModelSettings) -> Config:
    normed = "blk.0.attn_q_norm.weight" in settings.model.tensors
    return _config(settings) | experts_config(settings, by_sigmoid=True) | {"use_qk_norm": normed}


def _moe_shapes(config: Config, index: int) -> Shapes:
    attention = attention_shapes(config, head_norms=config["use_qk_norm"])
    return norm_shapes(config, *NORMS.values()) | attention | feed_forward_shapes(config, index)


ARCHITECTURES = {
    "glm4": Architecture(
        {"glm4": "Glm4ForCausalLM"},
        _FOUR_NORMS | ATTENTION | FUSED_MLP,
        _config,
        _shapes,
        overflows_float16=True,
    ),
    "glm4moe": Architecture(
        {"glm4_moe": "Glm4MoeForCausalLM"},
        NEWER_NORMS | ATTENTION | HEAD_NORMS | FEED_FORWARD,
        _moe_config,
        _moe_shapes,
    ),
}
