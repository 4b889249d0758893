from typing import Any

from vllm_backend_models.layers.routers import keep_routers_in_float32
from vllm_backend_models.spec import Attention, Experts, Family, Layer, Mlp


def has_experts(config: Any, index: int) -> bool:
    sparse = index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
    return sparse and config.num_experts > 0


FAMILY = Family(
    "Qwen3-MoE",
    architectures=("Qwen3MoeForCausalLM",),
    layer=lambda config, index: Layer(
        Attention(head_norms=("q_norm", "k_norm")),
        Experts() if has_experts(config, index) else Mlp(config.hidden_act),
    ),
    amend_config={"qwen3_moe": keep_routers_in_float32},
    inexpressible_options=("shared_expert_intermediate_size",),
    refused_options=("dual_chunk_attention_config",),
)
