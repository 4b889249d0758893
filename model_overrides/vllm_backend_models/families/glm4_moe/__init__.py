from typing import Any

from vllm_backend_models.families.deepseek import feed_forward
from vllm_backend_models.spec import Attention, Family, Layer, Mtp


def _layer(config: Any, index: int) -> Layer:
    norms = ("q_norm", "k_norm") if config.use_qk_norm else None
    return Layer(Attention(head_norms=norms), feed_forward(config, index))


def _build_layer(layer_class: type, config: Any, prefix: str) -> Any:
    configs = config.model_config.hf_config, config.cache_config, config.quant_config
    return layer_class(*configs, prefix)


FAMILY = Family(
    "GLM-4-MoE",
    architectures=("Glm4MoeForCausalLM",),
    layer=_layer,
    mtp=Mtp(lambda config: _layer(config, config.num_hidden_layers), _build_layer),
)
