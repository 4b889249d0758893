"""The `glm4moe` architecture, which has DeepSeek-V3's experts."""

from vllm_backend_models.families.deepseek.gguf import FEED_FORWARD, experts_config
from vllm_backend_models.families.glm4.gguf import glm_config
from vllm_backend_models.gguf.architecture import Architecture
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, HEAD_NORMS, NEWER_NORMS


def _config(settings: ModelSettings) -> Config:
    normed = "blk.0.attn_q_norm.weight" in settings.model.tensors
    config = glm_config(settings) | experts_config(settings, by_sigmoid=True)
    return config | {"use_qk_norm": normed}


ARCHITECTURES = {
    "glm4moe": Architecture(
        {"glm4_moe": "Glm4MoeForCausalLM"},
        NEWER_NORMS | ATTENTION | HEAD_NORMS | FEED_FORWARD,
        _config,
    )
}
