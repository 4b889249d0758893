from vllm_backend_models.spec import Family

FAMILY = Family("Phi-3", architectures=("Phi3ForCausalLM",))
