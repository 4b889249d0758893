"""The `olmo2` architecture. With sliding windows, it is OLMo 3."""

from vllm_backend_models.gguf.architecture import (
    Architecture,
    has_bias,
    rotary_by_kind,
    usual_config,
    window_config,
)
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, HEAD_NORMS, MLP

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


ARCHITECTURES = {
    "olmo2": Architecture(
        {"olmo2": "Olmo2ForCausalLM", "olmo3": "Olmo3ForCausalLM"},
        ATTENTION | HEAD_NORMS | MLP | _OUTPUT_NORMS,
        _config,
    )
}
