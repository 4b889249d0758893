"""The `qwen2` architecture."""

from vllm_backend_models.gguf.architecture import (
    ATTENTION,
    MLP,
    NORMS,
    Architecture,
    Config,
    usual_config,
    without_window,
)
from vllm_backend_models.gguf.settings import ModelSettings


def qwen_config(settings: ModelSettings) -> Config:
    return usual_config(settings) | without_window(settings)


ARCHITECTURES = {
    "qwen2": Architecture({"qwen2": "Qwen2ForCausalLM"}, NORMS | ATTENTION | MLP, qwen_config)
}
