from vllm_backend_models.spec import Attention, Experts, Family, Layer, Residual

FAMILY = Family(
    "GraniteMoE",
    architectures=("GraniteMoeForCausalLM",),
    layer=lambda config, _: Layer(
        Attention(),
        Experts("block_sparse_moe.experts", "block_sparse_moe.gate"),
        residual=Residual(branch_scale=config.residual_multiplier),
    ),
    embedding_scale=lambda config: config.embedding_multiplier,
)
