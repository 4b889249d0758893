from typing import Any

from vllm_backend_models.families.qwen3_next import hybrid_layer, hybrid_mtp
from vllm_backend_models.spec import Family


def _is_sparse(config: Any) -> bool:
    return "moe" in config.model_type


FAMILY = Family(
    "Qwen3.5",
    architectures=("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"),
    layer=lambda config, index: hybrid_layer(config, config.layer_types[index], _is_sparse(config)),
    mtp=hybrid_mtp(_is_sparse),
)
