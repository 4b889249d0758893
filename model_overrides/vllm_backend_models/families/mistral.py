from vllm_backend_models.mixers.query_scaling import QueryScaling
from vllm_backend_models.spec import Attention, Family, Layer, Mlp

FAMILY = Family(
    "Mistral",
    architectures=("MistralForCausalLM", "MinistralForCausalLM"),
    layer=lambda cfg, _: Layer(Attention(query_scaling=QueryScaling.of(cfg)), Mlp(cfg.hidden_act)),
)
