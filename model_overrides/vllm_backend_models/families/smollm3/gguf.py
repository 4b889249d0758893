"""The `smollm3` architecture."""

from vllm_backend_models.families.llama.gguf import (
    NAMES,
    llama_config,
    restore_adapter_order,
    restore_rotary_order,
)
from vllm_backend_models.gguf.architecture import Architecture, layer_count, without_window
from vllm_backend_models.gguf.settings import Config, ModelSettings


def _config(settings: ModelSettings) -> Config:
    config = llama_config(settings) | without_window(settings)
    if settings.has(key := "attention.rope_pattern"):
        config["no_rope_layers"] = settings.by_layer(key, layer_count(settings))
    else:
        settings.assume("each fourth layer has no rotary")
    return config


ARCHITECTURES = {
    "smollm3": Architecture(
        {"smollm3": "SmolLM3ForCausalLM"},
        NAMES,
        _config,
        restore_rotary_order,
        restore_adapter=restore_adapter_order,
    )
}
