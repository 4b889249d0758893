from vllm_backend_models.spec import Attention, Family, Layer, Mlp, Residual

FAMILY = Family(
    "Granite",
    architectures=("GraniteForCausalLM",),
    layer=lambda config, _: Layer(
        Attention(),
        Mlp(config.hidden_act),
        residual=Residual(branch_scale=config.residual_multiplier),
    ),
    embedding_scale=lambda config: config.embedding_multiplier,
)
