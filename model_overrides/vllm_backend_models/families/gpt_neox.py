from vllm_backend_models.family import Family

GPT_NEOX = Family(
    "GPT-NeoX",
    architectures=("GPTNeoXForCausalLM",),
    embedding="embed_in",
    final_norm="final_layer_norm",
    qkv="attention.query_key_value",
    qkv_by_head=True,
    attention="attention.attn",
    output="attention.dense",
    up="dense_h_to_4h",
    down="dense_4h_to_h",
    gated=lambda _: False,
    parallel_residual=lambda config: config.use_parallel_residual,
)
