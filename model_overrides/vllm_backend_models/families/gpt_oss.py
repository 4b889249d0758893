from typing import Any

from vllm_backend_models.family import Family, Routing


def _activation(config: Any) -> str:
    alpha, limit = config.swiglu_alpha, config.swiglu_limit
    usual = (alpha, limit) == (1.702, 7)
    return "clamped_swiglu" if usual else f"swiglu with alpha {alpha} and limit {limit}"


GPT_OSS = Family(
    "GPT-OSS",
    architectures=("GptOssForCausalLM",),
    definition="gpt_oss:GptOssForCausalLM",
    routing=lambda config, _: Routing(config.num_experts_per_tok, renormalize=True),
    router="mlp.router",
    activation=_activation,
)
