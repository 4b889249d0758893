from vllm_backend_models.family import Family

PHI3 = Family("Phi-3", architectures=("Phi3ForCausalLM",))
