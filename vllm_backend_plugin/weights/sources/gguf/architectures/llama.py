"""Llama, Mistral, Mixtral, Ministral 3 and SmolLM3, whose files reorder queries and keys."""

from torch import Tensor

from vllm_backend_plugin.weights.sources.gguf.architectures.common import (
    ATTENTION,
    MLP,
    NORMS,
    Architecture,
    Config,
    Shapes,
    attention_shapes,
    expert_counts,
    expert_shapes,
    has_bias,
    layer_count,
    mlp_names,
    norm_shapes,
    usual_config,
    usual_shapes,
    without_window,
)
from vllm_backend_plugin.weights.sources.gguf.parameters import Parameters
from vllm_backend_plugin.weights.sources.gguf.settings import ModelSettings

NAMES = NORMS | ATTENTION | MLP

_MIXTRAL_PARTS = "w1", "w3", "w2"
_MIXTRAL_EXPERTS, _MIXTRAL_ROUTER = "block_sparse_moe.experts", "block_sparse_moe.gate"
_FIRST_MISTRAL = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
}


def llama_config(settings: ModelSettings, kv_heads: int | None = None) -> Config:
    config = usual_config(settings, kv_heads)
    if "partial_rotary_factor" in config["rope_parameters"]:  # Whole heads were reordered.
        raise settings.refusal("rope.dimension_count")
    biased = {"attention_bias": "attn_q", "mlp_bias": "ffn_up"}
    return config | {key: has_bias(settings, module) for key, module in biased.items()}


def restore_rotary_order(parameters: Parameters, settings: ModelSettings) -> None:
    """The converter makes neighbours of the two rows that the rotary turns together."""
    share = settings.size("embedding_length") // settings.size("attention.head_count")
    pairs = settings.size("attention.key_length", share) // 2

    def in_halves(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, pairs, 2)).transpose(1, 2).flatten(0, 2)

    parameters.change_values(r"\.[qk]_proj\.(weight|bias)", in_halves)


def _llama_or_mixtral(settings: ModelSettings) -> Config:
    config = llama_config(settings)
    config |= _mistral_window(settings, config)
    if settings.take("expert_count", int, 0):
        return config | expert_counts(settings, "num_local_experts") | {"model_type": "mixtral"}
    return config | ({"model_type": "mistral"} if config["sliding_window"] else {})


def _mistral_window(settings: ModelSettings, config: Config) -> Config:
    """The converter drops it. Mistral 7B v0.1 has one, and is known by its sizes and its rotary."""
    if settings.has(key := "attention.sliding_window"):
        return {"sliding_window": settings.take(key, int) or None}
    if not config.items() >= _FIRST_MISTRAL.items():
        return without_window(settings)
    settings.assume("attention has the window of Mistral 7B v0.1, 4096 tokens")
    return {"sliding_window": 4096}


def _llama_or_mixtral_shapes(config: Config, _: int) -> Shapes:
    if config["model_type"] != "mixtral":
        return usual_shapes(config)
    names = _MIXTRAL_EXPERTS, _MIXTRAL_ROUTER, _MIXTRAL_PARTS
    experts = expert_shapes(config, config["num_local_experts"], 0, *names)
    return norm_shapes(config, *NORMS.values()) | attention_shapes(config) | experts


def _mistral3(settings: ModelSettings) -> Config:
    """The text model of Mistral Small 3.1 is a plain Mistral, and has this architecture too."""
    config = llama_config(settings)
    config |= _mistral_window(settings, config)
    if (rotary := config["rope_parameters"])["rope_type"] != "yarn":
        return config
    rotary["llama_4_scaling_beta"] = settings.take("attention.temperature_scale", float, 0.0)
    if divisor := settings.take("rope.scaling.yarn_log_multiplier", float, 0.0):
        rotary |= {"mscale": 1.0, "mscale_all_dim": divisor}
        settings.assume("YaRN's mscale is 1")
    return config | {"model_type": "ministral3"}


def _smollm3(settings: ModelSettings) -> Config:
    config = llama_config(settings) | without_window(settings)
    if settings.has(key := "attention.rope_pattern"):
        config["no_rope_layers"] = settings.by_layer(key, layer_count(settings))
    else:
        settings.assume("each fourth layer has no rotary")
    return config


ARCHITECTURES = {
    "llama": Architecture(
        {
            "llama": "LlamaForCausalLM",
            "mistral": "MistralForCausalLM",
            "mixtral": "MixtralForCausalLM",
        },
        NAMES
        | mlp_names(_MIXTRAL_EXPERTS, "_exps", _MIXTRAL_PARTS)
        | {"ffn_gate_inp": _MIXTRAL_ROUTER},
        _llama_or_mixtral,
        _llama_or_mixtral_shapes,
        restore_rotary_order,
    ),
    "mistral3": Architecture(
        {"mistral": "MistralForCausalLM", "ministral3": "Ministral3ForCausalLM"},
        NAMES,
        _mistral3,
        usual_shapes,
        restore_rotary_order,
    ),
    "smollm3": Architecture(
        {"smollm3": "SmolLM3ForCausalLM"}, NAMES, _smollm3, usual_shapes, restore_rotary_order
    ),
}
