"""The `phi3` architecture, whose projections are fused in the file as in the checkpoint."""

from vllm_backend_models.gguf.architecture import Architecture, usual_config
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import NORMS

FUSED_MLP = {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"}


def _config(settings: ModelSettings) -> Config:
    trained = settings.size("rope.scaling.original_context_length", settings.size("context_length"))
    return usual_config(settings) | {
        "sliding_window": settings.take("attention.sliding_window", int, 0) or None,
        "original_max_position_embeddings": trained,
    }


ARCHITECTURES = {
    "phi3": Architecture(
        {"phi3": "Phi3ForCausalLM"},
        NORMS | FUSED_MLP | {"attn_qkv": "self_attn.qkv_proj", "attn_output": "self_attn.o_proj"},
        _config,
    )
}
