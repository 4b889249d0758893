"""The `qwen2` architecture."""

from vllm_backend_models.gguf.architecture import Architecture, usual_config, without_window
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, MLP, NORMS


def qwen_config(settings: ModelSettings) -> Config:
    return usual_config(settings) | without_window(settings)


ARCHITECTURES = {
    "qwen2": Architecture({"qwen2": "Qwen2ForCausalLM"}, NORMS | ATTENTION | MLP, qwen_config)
}
