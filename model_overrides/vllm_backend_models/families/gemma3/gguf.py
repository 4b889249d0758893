"""The `gemma3` architecture."""

from vllm_backend_models.families.gemma2.gguf import FOUR_NORMS, query_scalar, restore_norms
from vllm_backend_models.gguf.architecture import (
    Architecture,
    rotary_by_kind,
    usual_config,
    window_config,
)
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, HEAD_NORMS, MLP


def _config(settings: ModelSettings) -> Config:
    config = usual_config(settings)
    return config | {
        **query_scalar(settings, config, layers_of_27b=62),
        **window_config(settings, period=6),
        **rotary_by_kind(settings, config["rope_parameters"], 10_000.0),
        "final_logit_softcapping": settings.take("final_logit_softcapping", float, 0.0) or None,
    }


ARCHITECTURES = {
    "gemma3": Architecture(
        {"gemma3_text": "Gemma3ForCausalLM"},
        FOUR_NORMS | ATTENTION | HEAD_NORMS | MLP,
        _config,
        restore_norms,
        overflows_float16=True,
    )
}
