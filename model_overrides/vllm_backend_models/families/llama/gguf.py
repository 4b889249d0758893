"""The `llama` architecture, to which Mistral and Mixtral convert too."""

from functools import partial
from typing import Any

from torch import Tensor

from vllm_backend_models.gguf.architecture import (
    Architecture,
    expert_counts,
    has_bias,
    usual_config,
    without_window,
)
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, MLP, NORMS, mlp_names

NAMES = NORMS | ATTENTION | MLP

_MIXTRAL_NAMES = mlp_names("block_sparse_moe.experts", "_exps", ("w1", "w3", "w2")) | {
    "ffn_gate_inp": "block_sparse_moe.gate"
}
_MIXTRAL_SAVED_AS = {
    "mlp.gate.": "block_sparse_moe.gate.",
    "mlp.experts.gate_proj": "block_sparse_moe.experts.w1",
    "mlp.experts.up_proj": "block_sparse_moe.experts.w3",
    "mlp.experts.down_proj": "block_sparse_moe.experts.w2",
}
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
    """Reorders the Q and K rows from GGUF's interleaved rotary pairs back into two halves."""
    share = settings.size("embedding_length") // settings.size("attention.head_count")
    in_halves = partial(_in_halves, settings.size("attention.key_length", share))
    parameters.change_values(r"\.[qk]_proj\.(weight|bias)", in_halves)


def restore_adapter_order(factors: Parameters, config: Any) -> None:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    factors.change_values(r"\.[qk]_proj\.lora_b", partial(_in_halves, size))


def _in_halves(head_size: int, rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _llama_or_mixtral(settings: ModelSettings) -> Config:
    config = llama_config(settings)
    config |= mistral_window(settings, config)
    if settings.take("expert_count", int, 0):
        return config | expert_counts(settings, "num_local_experts") | {"model_type": "mixtral"}
    return config | ({"model_type": "mistral"} if config["sliding_window"] else {})


def mistral_window(settings: ModelSettings, config: Config) -> Config:
    """Infers the sliding window that the converter drops. Mistral 7B v0.1 is known by its sizes."""
    if settings.has(key := "attention.sliding_window"):
        return {"sliding_window": settings.take(key, int) or None}
    if not config.items() >= _FIRST_MISTRAL.items():
        return without_window(settings)
    settings.assume("attention has the window of Mistral 7B v0.1, 4096 tokens")
    return {"sliding_window": 4096}


ARCHITECTURES = {
    "llama": Architecture(
        {
            "llama": "LlamaForCausalLM",
            "mistral": "MistralForCausalLM",
            "mixtral": "MixtralForCausalLM",
        },
        NAMES | _MIXTRAL_NAMES,
        _llama_or_mixtral,
        restore_rotary_order,
        saved_as=_MIXTRAL_SAVED_AS,
        restore_adapter=restore_adapter_order,
    )
}
