from vllm_backend_models.families import olmo2
from vllm_backend_models.spec import Family

FAMILY = Family("OLMo 3", architectures=("Olmo3ForCausalLM",), layer=olmo2.FAMILY.layer)
