from typing import Any

from vllm_backend_models.mixers.latent import LatentAttention
from vllm_backend_models.spec import Experts, Family, Layer, Mlp, Mtp


def feed_forward(config: Any, index: int) -> Mlp | Experts:
    dense = index < config.first_k_dense_replace or index % getattr(config, "moe_layer_freq", 1)
    if dense or not config.n_routed_experts:
        return Mlp(config.hidden_act)
    shared = Mlp(config.hidden_act, "mlp.shared_experts") if config.n_shared_experts else None
    return Experts(shared=shared)


def _layer(config: Any, index: int) -> Layer:
    return Layer(LatentAttention(), feed_forward(config, index))


FAMILY = Family(
    "DeepSeek-V2/V3",
    architectures=("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM"),
    layer=_layer,
    mtp=Mtp(
        lambda config: _layer(config, config.num_hidden_layers),
        lambda layer_class, config, prefix: layer_class(config, prefix),
    ),
    inexpressible_options=("llama_4_scaling",),
)
