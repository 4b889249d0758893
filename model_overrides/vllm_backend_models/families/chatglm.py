from vllm_backend_models.family import Family

CHATGLM = Family(
    "ChatGLM2/3",
    architectures=("ChatGLMModel", "ChatGLMForConditionalGeneration"),
    decoder="transformer",
    embedding="embedding",
    layers="encoder.layers",
    final_norm="encoder.final_layernorm",
    qkv="self_attention.query_key_value",
    attention="self_attention.attn",
    output="self_attention.dense",
    up="dense_h_to_4h",
    down="dense_4h_to_h",
    activation=lambda _: "silu",
    residual_after_norm=lambda config: config.apply_residual_connection_post_layernorm,
    refused_options=("pre_seq_len", "quantization_bit", "chatglm2_rope_ratio"),
)
