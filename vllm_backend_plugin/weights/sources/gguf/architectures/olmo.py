"""OLMo 2, and OLMo 3, which differs by its windows."""

from vllm_backend_plugin.weights.sources.gguf.architectures.common import (
    ATTENTION,
    HEAD_NORMS,
    MLP,
    Architecture,
    Config,
    Shapes,
    attention_shapes,
    has_bias,
    mlp_shapes,
    norm_shapes,
    rotary_by_kind,
    usual_config,
    window_config,
)
from vllm_backend_plugin.weights.sources.gguf.settings import ModelSettings

_OUTPUT_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _config(settings: ModelSettings) -> Config:
    config: Config = usual_config(settings) | {"attention_bias": has_bias(settings, "attn_q")}
    if not (windows := window_config(settings, period=4))["sliding_window"]:
        return config
    full = config["rope_parameters"]
    rotaries = rotary_by_kind(settings, full, full["rope_theta"])
    return config | windows | rotaries | {"model_type": "olmo3"}


def _shapes(config: Config, _: int) -> Shapes:
    attention = attention_shapes(config)
    # Each of these norms spans all the heads.
    attention |= {f"self_attn.{x}_norm": attention[f"self_attn.{x}_proj"][:1] for x in "qk"}
    return attention | mlp_shapes(config) | norm_shapes(config, *_OUTPUT_NORMS.values())


ARCHITECTURES = {
    "olmo2": Architecture(
        {"olmo2": "Olmo2ForCausalLM", "olmo3": "Olmo3ForCausalLM"},
        ATTENTION | HEAD_NORMS | MLP | _OUTPUT_NORMS,
        _config,
        _shapes,
    )
}
