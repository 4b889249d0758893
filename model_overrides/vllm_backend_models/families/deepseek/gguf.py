"""The `deepseek2` architecture, to which DeepSeek-V2 and V3 convert."""

from dataclasses import replace

import torch
from gguf import ExpertGatingFuncType
from torch import Tensor

from vllm_backend_models.gguf.architecture import Architecture, base_config, expert_counts
from vllm_backend_models.gguf.parameters import Parameter, Parameters, misfit
from vllm_backend_models.gguf.rotary import rope_parameters
from vllm_backend_models.gguf.settings import KV_HEADS, Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, EXPERTS, MLP, NORMS, mlp_names

_SHARED, _CHOICE_BIAS = "mlp.shared_experts", "mlp.gate.e_score_correction_bias"
FEED_FORWARD = MLP | EXPERTS | mlp_names(_SHARED, "_shexp") | {"exp_probs_b.bias": _CHOICE_BIAS}
# Early files lack the groups. These are DeepSeek-V2's and V3's, by their width and their experts.
_PUBLISHED_GROUPS = {(5120, 160): (8, 3), (7168, 256): (8, 4)}
_LATENT = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    **{f"attn_{x}_b": f"self_attn.{x}_b_proj" for x in ("q", "k", "v", "kv")},
}


def experts_config(settings: ModelSettings, by_sigmoid: bool) -> Config:
    scoring = ExpertGatingFuncType.SIGMOID if by_sigmoid else ExpertGatingFuncType.SOFTMAX
    if settings.take("expert_gating_func", int, 0) not in (0, scoring):
        raise settings.refusal("expert_gating_func")
    counts = expert_counts(settings, "n_routed_experts")
    return counts | {
        **_groups(settings, *counts.values()),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "n_shared_experts": settings.size("expert_shared_count"),
        "first_k_dense_replace": settings.take("leading_dense_block_count", int, 0),
        "routed_scaling_factor": settings.scale("expert_weights_scale"),
        "norm_topk_prob": settings.take("expert_weights_norm", bool, False),
    }


def _groups(settings: ModelSettings, experts: int, chosen: int) -> Config:
    key, used_key = "expert_group_count", "expert_group_used_count"
    groups, used = _PUBLISHED_GROUPS.get((settings.size("embedding_length"), experts), (1, 1))
    if settings.has(key):
        groups = settings.take(key, int) or 1
        used = settings.at_most(groups, used_key) if groups > 1 else 1
    else:
        settings.assume(f"n_group is {groups} and topk_group is {used}")
    settings.ignore(used_key)
    if experts % groups or experts // groups * used < chosen:
        raise settings.invalid(key, f"a divisor of the {experts} experts that leaves {chosen}")
    return {"n_group": groups, "topk_group": used}


def _config(settings: ModelSettings) -> Config:
    is_v3 = any(name.endswith(".exp_probs_b.bias") for name in settings.model.tensors)
    config = base_config(settings) | _latent_config(settings) | experts_config(settings, is_v3)
    v2_method = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
    return config | {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        "scoring_func": "sigmoid" if is_v3 else "softmax",
        "topk_method": "noaux_tc" if is_v3 else v2_method,
        "intermediate_size": settings.size("feed_forward_length"),
    }


def _latent_config(settings: ModelSettings) -> Config:
    # In newer files, the usual settings describe the cache, which has one head for the latents.
    settings.ignore(KV_HEADS, "attention.key_length")
    ending = "_mla" if settings.has("attention.key_length_mla") else ""
    rotary = rope_parameters(settings, rope_dim := settings.size("rope.dimension_count"))
    if tenth := settings.take("rope.scaling.yarn_log_multiplier", float, 0.0):
        rotary |= dict.fromkeys(["mscale", "mscale_all_dim"], round(10 * tenth, 6))
        settings.assume("YaRN's mscale equals its mscale_all_dim")
    return {
        "num_key_value_heads": settings.size("attention.head_count"),
        "q_lora_rank": settings.take("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": settings.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": settings.size(f"attention.key_length{ending}") - rope_dim,
        "v_head_dim": settings.size(f"attention.value_length{ending}"),
        "rope_parameters": rotary,
    }


def _restore(parameters: Parameters, _: ModelSettings) -> None:
    parameters.join("k_b_proj", "v_b_proj", "kv_b_proj", _join_kv_b_proj)
    # Attention keeps this matrix in floats, however it is stored.
    parameters.change(r"\.kv_b_proj\.weight", Parameter.in_floats)


def _join_kv_b_proj(keys: Parameter, values: Parameter) -> Parameter:
    """Rebuilds `kv_b_proj`. The keys' part is stored transposed, so its blocks must be decoded."""
    if not len(keys.shape) == len(values.shape) == 3 or keys.shape[:2] != values.shape[::2]:
        raise misfit(keys, values)
    if keys.is_quantized or keys.type_name != values.type_name:
        keys, values = keys.widened(), values.widened()

    def joined(transposed: Tensor) -> Tensor:
        return torch.cat([transposed.mT, values.read(None)], dim=1).flatten(0, 1)

    heads, latent, size = keys.shape
    return replace(keys.changed(joined), shape=(heads * (size + values.shape[1]), latent))


ARCHITECTURES = {
    "deepseek2": Architecture(
        {"deepseek_v2": "DeepseekV2ForCausalLM", "deepseek_v3": "DeepseekV3ForCausalLM"},
        NORMS | ATTENTION | _LATENT | FEED_FORWARD,
        _config,
        _restore,
    )
}
