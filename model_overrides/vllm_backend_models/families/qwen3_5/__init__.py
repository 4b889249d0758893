from vllm_backend_models.families.qwen3_next import hybrid_layer
from vllm_backend_models.spec import Family

FAMILY = Family(
    "Qwen3.5",
    architectures=("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"),
    layer=lambda config, index: hybrid_layer(config, index, "moe" in config.model_type),
)
