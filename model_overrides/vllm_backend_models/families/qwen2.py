from vllm_backend_models.family import Family

QWEN2 = Family("Qwen2", architectures=("Qwen2ForCausalLM",))
