"""Qwen2, Qwen3 and Qwen3-MoE."""

from vllm_backend_plugin.weights.sources.gguf.architectures.common import (
    ATTENTION,
    EXPERTS,
    HEAD_NORMS,
    MLP,
    NORMS,
    Architecture,
    Config,
    Shapes,
    attention_shapes,
    expert_counts,
    expert_shapes,
    norm_shapes,
    usual_config,
    usual_shapes,
    without_window,
)
from vllm_backend_plugin.weights.sources.gguf.settings import ModelSettings


def experts_config(settings: ModelSettings) -> Config:
    inner = settings.size("expert_feed_forward_length")
    counts = expert_counts(settings, "num_experts")
    if not settings.has(key := "expert_weights_norm"):
        settings.assume("the chosen experts' weights are normalized (norm_topk_prob)")
    normalizes = settings.take(key, bool, True)
    return counts | {"moe_intermediate_size": inner, "norm_topk_prob": normalizes}


def _config(settings: ModelSettings) -> Config:
    return usual_config(settings) | without_window(settings)


def routed_shapes(config: Config) -> Shapes:
    count = config.get("num_experts") or config["num_local_experts"]  # Transformers saves either.
    return expert_shapes(config, count, config["moe_intermediate_size"])


def _moe_shapes(config: Config, _: int) -> Shapes:
    attention = attention_shapes(config, head_norms=True)
    return norm_shapes(config, *NORMS.values()) | attention | routed_shapes(config)


ARCHITECTURES = {
    "qwen2": Architecture(
        {"qwen2": "Qwen2ForCausalLM"}, NORMS | ATTENTION | MLP, _config, usual_shapes
    ),
    "qwen3": Architecture(
        {"qwen3": "Qwen3ForCausalLM"},
        NORMS | ATTENTION | HEAD_NORMS | MLP,
        _config,
        lambda config, _: usual_shapes(config) | attention_shapes(config, head_norms=True),
    ),
    "qwen3moe": Architecture(
        {"qwen3_moe": "Qwen3MoeForCausalLM"},
        NORMS | ATTENTION | HEAD_NORMS | EXPERTS,
        lambda settings: _config(settings) | experts_config(settings),
        _moe_shapes,
    ),
}
