from typing import Any

from vllm_backend_models.families.deepseek import feed_forward
from vllm_backend_models.spec import Attention, Family, Layer


def _layer(config: Any, index: int) -> Layer:
    norms = ("q_norm", "k_norm") if config.use_qk_norm else None
    return Layer(Attention(head_norms=norms), feed_forward(config, index))


FAMILY = Family("GLM-4-MoE", architectures=("Glm4MoeForCausalLM",), layer=_layer)
