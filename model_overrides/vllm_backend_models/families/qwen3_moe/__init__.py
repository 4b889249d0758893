from typing import Any

from vllm_backend_models.layers.routers import keep_routers_in_float32
from vllm_backend_models.spec import Attention, Experts, Family, Layer, Mlp


def has_experts(config: Any, index: int) -> bool:
    sparse = index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
    return sparse and config.num_experts > 0


def _amend(config: Any) -> None:
    keep_routers_in_float32(config)
    # vLLM tells quantization and LoRA of the dense MLP's fused linear only if this lists a layer.
    layers = range(config.num_hidden_layers)
    config.mlp_only_layers = [index for index in layers if not has_experts(config, index)]


FAMILY = Family(
    "Qwen3-MoE",
    architectures=("Qwen3MoeForCausalLM",),
    layer=lambda config, index: Layer(
        Attention(head_norms=("q_norm", "k_norm")),
        Experts() if has_experts(config, index) else Mlp(config.hidden_act),
    ),
    amend_config={"qwen3_moe": _amend},
    inexpressible_options=("shared_expert_intermediate_size",),
    refused_options=("dual_chunk_attention_config",),
)
