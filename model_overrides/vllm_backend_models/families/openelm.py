from vllm_backend_models.family import Family

OPENELM = Family(
    "OpenELM",
    architectures=("OpenELMForCausalLM",),
    definition="openelm:OpenElmForCausalLM",
    decoder="transformer",
    embedding="token_embeddings",
    input_norm="attn_norm",
    qkv="attn.qkv_proj",
    query_norm="attn.q_norm",
    key_norm="attn.k_norm",
    attention="attn.attn",
    output="attn.out_proj",
    post_norm="ffn_norm",
    mlp="ffn",
    up="proj_1",
    down="proj_2",
    gated=lambda config: config.ffn_with_glu,
    activation=lambda config: config.activation_fn_name,
)
