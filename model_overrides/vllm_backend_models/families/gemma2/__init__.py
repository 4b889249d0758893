from vllm_backend_models.spec import Attention, Family, Layer, Mlp

FAMILY = Family(
    "Gemma2",
    architectures=("Gemma2ForCausalLM",),
    layer=lambda config, _: Layer(
        Attention(),
        Mlp(config.hidden_activation),
        mixer_output_norm="post_attention_layernorm",
        post_norm="pre_feedforward_layernorm",
        feed_forward_output_norm="post_feedforward_layernorm",
    ),
    embedding_scale=lambda config: config.hidden_size**0.5,
    refused_options=("use_bidirectional_attention",),
)
