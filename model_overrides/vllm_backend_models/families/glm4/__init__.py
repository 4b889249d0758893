from vllm_backend_models.spec import Attention, Family, Layer, Mlp

FAMILY = Family(
    "GLM-4",
    architectures=("Glm4ForCausalLM",),
    layer=lambda config, _: Layer(
        Attention(),
        Mlp(config.hidden_act),
        mixer_output_norm="post_self_attn_layernorm",
        feed_forward_output_norm="post_mlp_layernorm",
    ),
)
