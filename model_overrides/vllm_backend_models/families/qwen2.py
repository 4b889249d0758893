from vllm_backend_models.family import Family

QWEN2 = Family(architectures=("Qwen2ForCausalLM",))
