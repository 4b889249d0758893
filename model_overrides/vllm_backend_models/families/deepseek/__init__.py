from typing import Any

from vllm_backend_models.mixers.latent import LatentAttention
from vllm_backend_models.spec import Experts, Family, Layer, Mlp


def feed_forward(config: Any, index: int) -> Mlp | Experts:
    dense = index < config.first_k_dense_replace or index % getattr(config, "moe_layer_freq", 1)
    if dense or not config.n_routed_experts:
        return Mlp(config.hidden_act)
    shared = Mlp(config.hidden_act, "mlp.shared_experts") if config.n_shared_experts else None
    return Experts(shared=shared)


FAMILY = Family(
    "DeepSeek-V2/V3",
    architectures=("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM"),
    layer=lambda config, index: Layer(LatentAttention(), feed_forward(config, index)),
    inexpressible_options=("llama_4_scaling",),
)
