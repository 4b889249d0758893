"""The `mistral3` architecture."""

from vllm_backend_models.families.llama.gguf import (
    NAMES,
    llama_config,
    mistral_window,
    restore_adapter_order,
    restore_rotary_order,
)
from vllm_backend_models.gguf.architecture import Architecture
from vllm_backend_models.gguf.settings import Config, ModelSettings


def _config(settings: ModelSettings) -> Config:
    """Reads a Ministral 3, or without YaRN a plain Mistral, such as Small 3.1's text model."""
    config = llama_config(settings)
    config |= mistral_window(settings, config)
    if (rotary := config["rope_parameters"])["rope_type"] != "yarn":
        return config
    rotary["llama_4_scaling_beta"] = settings.take("attention.temperature_scale", float, 0.0)
    if divisor := settings.take("rope.scaling.yarn_log_multiplier", float, 0.0):
        rotary |= {"mscale": 1.0, "mscale_all_dim": divisor}
        settings.assume("YaRN's mscale is 1")
    return config | {"model_type": "ministral3"}


ARCHITECTURES = {
    "mistral3": Architecture(
        {"mistral": "MistralForCausalLM", "ministral3": "Ministral3ForCausalLM"},
        NAMES,
        _config,
        restore_rotary_order,
        restore_adapter=restore_adapter_order,
    )
}
