"""Reconciles settings that one of transformers and vLLM hard-codes, and the other reads from keys.

A maker's config.json has the keys for both. One that transformers' own class wrote has not.
"""

from collections.abc import Callable
from typing import Any

from vllm_backend_errors import RefusalError

_SIGMOID_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_ONE_GROUP = {"n_group": 1, "topk_group": 1}


def _head_size(config: Any) -> dict[str, Any]:
    return {"head_dim": config.hidden_size // config.num_attention_heads}


def _widths(config: Any) -> dict[str, Any]:
    return dict.fromkeys(["block_dim", "conv_dim"], config.hidden_size)


def _dense_layers(config: Any) -> dict[str, Any]:
    kinds = getattr(config, "mlp_layer_types", None) or ()
    return {"first_k_dense_replace": [*kinds, "sparse"].index("sparse")}


# By `model_type`, the keys that tell vLLM what transformers always does.
_FIXED_IN_TRANSFORMERS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "afmoe": lambda _: {"score_func": "sigmoid", "route_norm": True} | _ONE_GROUP,
    "deepseek_v3": lambda _: _SIGMOID_ROUTER,
    "glm4_moe": _head_size,
    "glm4_moe_lite": lambda config: _SIGMOID_ROUTER | _dense_layers(config),
    "glm4v_moe_text": lambda config: {"use_qk_norm": False} | _head_size(config),
    "glm4v_text": lambda _: {"attention_bias": True},
    "hy_v3": lambda config: {
        "expert_hidden_dim": config.moe_intermediate_size,
        "route_norm": True,
        "qk_norm": True,
        **_dense_layers(config),
    },
    "lfm2": _widths,
    "lfm2_moe": _widths,
    "minimax_m2": lambda config: {
        "rotary_dim": config.head_dim,  # A partial_rotary_factor takes precedence.
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "qwen3_vl_moe_text": lambda _: {"norm_topk_prob": True},
}

_DEEPSEEK = {"attention_bias": False, "mlp_bias": False, "rope_interleave": True}
# By `model_type`, the keys that vLLM's class never reads, with what it always does.
_FIXED_IN_VLLM: dict[str, dict[str, Any]] = {
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK,
    "granitemoe": {"attention_bias": False, "hidden_act": "silu"},
    "mixtral": {"hidden_act": "silu"},
    "qwen3_moe": {"attention_bias": False, "hidden_act": "silu"},
    "qwen3_next": {"attention_bias": False},
}


def add_implied_keys(config: Any) -> None:
    """Fills in the text config's unset keys that vLLM reads, and that transformers hard-codes."""
    if implied := _FIXED_IN_TRANSFORMERS.get(config.model_type):
        keys = implied(config).items()
        config.update({key: value for key, value in keys if getattr(config, key, None) is None})
    if config.model_type == "deepseek_v2" and getattr(config, "topk_method", None) == "greedy":
        config.update(_ONE_GROUP)  # vLLM would choose by groups all the same.


def refuse_unread_keys(config: Any) -> None:
    for key, fixed in _FIXED_IN_VLLM.get(config.model_type, {}).items():
        if (value := getattr(config, key, fixed)) != fixed:
            raise RefusalError(
                f"vllm-backend-plugin does not support this model, because its config sets {key} "
                f"to {value!r}, and vLLM always takes it for {fixed!r}. Serve a checkpoint that "
                f"keeps to {config.model_type}'s usual config."
            )
