from typing import Any

from vllm_backend_models.family import Family, Routing


def is_v1(config: Any) -> bool:
    """The V1 architectures follow transformers; the first one follows Tencent's own code."""
    return "HunYuanForCausalLM" not in config.architectures


def of_layer(config: Any, key: str, layer: int, default: int) -> int:
    """The experts' sizes are given for all layers at once, or in a list."""
    value = getattr(config, key, None)
    return default if value is None else value[layer] if isinstance(value, list) else value


def _routing(config: Any, layer: int) -> Routing:
    top_k = of_layer(config, "moe_topk", layer, 1)
    return Routing(top_k, renormalize=top_k > 1 or is_v1(config))


HUNYUAN = Family(
    "Hunyuan",
    architectures=("HunYuanForCausalLM", "HunYuanDenseV1ForCausalLM", "HunYuanMoEV1ForCausalLM"),
    definition="hunyuan:HunyuanForCausalLM",
    sharing_query="self_attn.q_proj",
    query_norm="self_attn.query_layernorm",
    key_norm="self_attn.key_layernorm",
    norm_after_rotary=True,
    routing=_routing,
    router="mlp.gate.wg",
    shared_expert="mlp.shared_mlp",
)
