from vllm_backend_models.spec import Family

FAMILY = Family("Llama", architectures=("LlamaForCausalLM",))
