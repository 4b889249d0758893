"""Phi-3, whose projections are fused in the file as in the original."""

from vllm_backend_plugin.weights.sources.gguf.architectures.common import (
    NORMS,
    Architecture,
    Config,
    Shapes,
    attention_shapes,
    mlp_shapes,
    norm_shapes,
    usual_config,
)
from vllm_backend_plugin.weights.sources.gguf.settings import ModelSettings

FUSED_MLP = {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"}


def fused_mlp_shapes(config: Config) -> Shapes:
    return mlp_shapes(config, parts=("gate_up_proj", "down_proj"))


def _config(settings: ModelSettings) -> Config:
    trained = settings.size("rope.scaling.original_context_length", settings.size("context_length"))
    return usual_config(settings) | {
        "sliding_window": settings.take("attention.sliding_window", int, 0) or None,
        "original_max_position_embeddings": trained,
    }


def _shapes(config: Config, _: int) -> Shapes:
    attention = attention_shapes(config)
    rows = sum(attention.pop(f"self_attn.{x}_proj")[0] for x in "qkv")
    attention["self_attn.qkv_proj"] = rows, config["hidden_size"]
    return norm_shapes(config, *NORMS.values()) | attention | fused_mlp_shapes(config)


ARCHITECTURES = {
    "phi3": Architecture(
        {"phi3": "Phi3ForCausalLM"},
        NORMS | FUSED_MLP | {"attn_qkv": "self_attn.qkv_proj", "attn_output": "self_attn.o_proj"},
        _config,
        _shapes,
    )
}
