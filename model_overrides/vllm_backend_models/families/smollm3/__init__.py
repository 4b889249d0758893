from vllm_backend_models.spec import Attention, Family, Layer, Mlp

FAMILY = Family(
    "SmolLM3",
    architectures=("SmolLM3ForCausalLM",),
    layer=lambda config, index: Layer(
        # Despite its name, that list has a 1 for each layer with a rotary.
        Attention(rotary="rotary_emb" if config.no_rope_layers[index] else None),
        Mlp(config.hidden_act),
    ),
)
