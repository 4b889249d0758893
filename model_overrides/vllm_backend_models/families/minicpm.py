from vllm_backend_models.family import Family

# vLLM's outer forward divides the last hidden states by hidden_size / dim_model_base.
MINICPM = Family(
    "MiniCPM",
    architectures=("MiniCPMForCausalLM",),
    embedding_scale=lambda config: config.scale_emb,
    branch_scale=lambda config: config.scale_depth / config.num_hidden_layers**0.5,
    refused_options=("attention_bias", "sparse_config"),
)
