"""The `qwen3` architecture."""

from vllm_backend_models.families.qwen2.gguf import qwen_config
from vllm_backend_models.gguf.architecture import Architecture
from vllm_backend_models.gguf.tensor_names import ATTENTION, HEAD_NORMS, MLP, NORMS

ARCHITECTURES = {
    "qwen3": Architecture(
        {"qwen3": "Qwen3ForCausalLM"}, NORMS | ATTENTION | HEAD_NORMS | MLP, qwen_config
    )
}
