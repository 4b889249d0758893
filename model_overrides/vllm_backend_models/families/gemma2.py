from vllm_backend_models.family import Family

GEMMA2 = Family(
    "Gemma2",
    architectures=("Gemma2ForCausalLM",),
    attention_output_norm="post_attention_layernorm",
    post_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
    activation=lambda config: config.hidden_activation,
    embedding_scale=lambda config: config.hidden_size**0.5,
    refused_options=("use_bidirectional_attention",),
)
