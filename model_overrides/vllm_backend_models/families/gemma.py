from vllm_backend_models.family import Family

GEMMA = Family(
    "Gemma",
    architectures=("GemmaForCausalLM",),
    embedding_scale=lambda config: config.hidden_size**0.5,
)
