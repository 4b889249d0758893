from vllm_backend_models.spec import Family

FAMILY = Family("Qwen2", architectures=("Qwen2ForCausalLM",))
