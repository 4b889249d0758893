from typing import Any

from vllm_backend_models.mixers.mamba2 import Mamba2
from vllm_backend_models.spec import Attention, Experts, Family, Layer, Mlp, Residual


def _layer(config: Any, index: int) -> Layer:
    attention = Attention(rotary="rotary_emb" if config.position_embedding_type == "rope" else None)
    mlp = Mlp(config.hidden_act, "shared_mlp", "input_linear", "output_linear")
    shared = mlp if config.shared_intermediate_size else None
    experts = Experts("block_sparse_moe.experts", "block_sparse_moe.gate", shared)
    return Layer(
        attention if config.layer_types[index] in ("attention", "full_attention") else Mamba2(),
        experts if config.num_local_experts else mlp,
        residual=Residual(branch_scale=config.residual_multiplier),
    )


FAMILY = Family(
    "Granite 4",
    architectures=("GraniteMoeHybridForCausalLM",),
    layer=_layer,
    embedding_scale=lambda config: config.embedding_multiplier,
)
