from vllm_backend_models.families import mistral
from vllm_backend_models.spec import Family

FAMILY = Family("Ministral 3", architectures=("Ministral3ForCausalLM",), layer=mistral.FAMILY.layer)
