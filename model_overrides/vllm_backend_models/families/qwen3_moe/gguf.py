"""The `qwen3moe` and `qwen3vlmoe` architectures."""

from vllm_backend_models.families.qwen2.gguf import qwen_config, text_of_image_model
from vllm_backend_models.gguf.architecture import Architecture, expert_counts
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, EXPERTS, HEAD_NORMS, NORMS


def experts_config(settings: ModelSettings) -> Config:
    inner = settings.size("expert_feed_forward_length")
    counts = expert_counts(settings, "num_experts")
    if not settings.has(key := "expert_weights_norm"):
        settings.assume("the chosen experts' weights are normalized (norm_topk_prob)")
    normalizes = settings.take(key, bool, True)
    return counts | {"moe_intermediate_size": inner, "norm_topk_prob": normalizes}


_QWEN3_MOE = Architecture(
    {"qwen3_moe": "Qwen3MoeForCausalLM"},
    NORMS | ATTENTION | HEAD_NORMS | EXPERTS,
    lambda settings: qwen_config(settings) | experts_config(settings),
)
ARCHITECTURES = {"qwen3moe": _QWEN3_MOE, "qwen3vlmoe": text_of_image_model(_QWEN3_MOE)}
