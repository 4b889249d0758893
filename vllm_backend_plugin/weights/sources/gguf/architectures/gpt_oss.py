"""GPT-OSS."""

from vllm_backend_plugin.weights.sources.gguf.architectures.common import (
    ATTENTION,
    EXPERTS,
    NEWER_NORMS,
    Architecture,
    Config,
    Shapes,
    attention_shapes,
    expert_counts,
    expert_shapes,
    norm_shapes,
    usual_config,
)
from vllm_backend_plugin.weights.sources.gguf.settings import ModelSettings


def _config(settings: ModelSettings) -> Config:
    config = usual_config(settings) | expert_counts(settings, "num_local_experts")
    if (rotary := config["rope_parameters"])["rope_type"] == "yarn":
        rotary.setdefault("truncate", False)  # Its first files were written before that setting.
    return config | {
        "intermediate_size": settings.size("expert_feed_forward_length"),
        "sliding_window": settings.size("attention.sliding_window"),
    }


def _shapes(config: Config, _: int) -> Shapes:
    attention = attention_shapes(config) | {"self_attn.sinks": (config["num_attention_heads"],)}
    experts = expert_shapes(config, config["num_local_experts"], router="mlp.router")
    return norm_shapes(config, *NEWER_NORMS.values()) | attention | experts


ARCHITECTURES = {
    "gpt-oss": Architecture(
        {"gpt_oss": "GptOssForCausalLM"},
        NEWER_NORMS
        | ATTENTION
        | EXPERTS
        | {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"},
        _config,
        _shapes,
        overflows_float16=True,
    )
}
