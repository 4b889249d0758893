from vllm_backend_models.family import Family

LLAMA = Family(architectures=("LlamaForCausalLM",))
