from vllm_backend_models.family import Family

LLAMA = Family("Llama", architectures=("LlamaForCausalLM",))
