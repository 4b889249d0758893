from vllm_backend_models.family import Family

ERNIE = Family("ERNIE 4.5", architectures=("Ernie4_5ForCausalLM",), interleaved_rotary=True)
