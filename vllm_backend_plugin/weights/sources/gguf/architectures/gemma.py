"""Gemma2 and Gemma3, whose norms the converter stores plus one."""

from vllm_backend_plugin.weights.sources.gguf.architectures.common import (
    ATTENTION,
    HEAD_NORMS,
    MLP,
    NEWER_NORMS,
    Architecture,
    Config,
    Shapes,
    attention_shapes,
    mlp_shapes,
    norm_shapes,
    rotary_by_kind,
    usual_config,
    window_config,
)
from vllm_backend_plugin.weights.sources.gguf.parameters import Parameters
from vllm_backend_plugin.weights.sources.gguf.settings import ModelSettings

FOUR_NORMS = NEWER_NORMS | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _query_scalar(settings: ModelSettings, config: Config, layers_of_27b: int) -> Config:
    """The file lacks the queries' scale. Only the 27B's is not that of its heads' size."""
    share = config["hidden_size"] // config["num_attention_heads"]
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = share if is_27b else config["head_dim"]
    settings.assume(f"query_pre_attn_scalar is {scalar}")
    return {"query_pre_attn_scalar": scalar}


def _gemma2(settings: ModelSettings) -> Config:
    config = usual_config(settings)
    return config | {
        **_query_scalar(settings, config, layers_of_27b=46),
        "sliding_window": settings.size("attention.sliding_window", 4096),
        "attn_logit_softcapping": settings.above(0, "attn_logit_softcapping"),
        "final_logit_softcapping": settings.above(0, "final_logit_softcapping"),
    }


def _gemma3(settings: ModelSettings) -> Config:
    config = usual_config(settings)
    return config | {
        **_query_scalar(settings, config, layers_of_27b=62),
        **window_config(settings, period=6),
        **rotary_by_kind(settings, config["rope_parameters"], 10_000.0),
        "final_logit_softcapping": settings.take("final_logit_softcapping", float, 0.0) or None,
    }


def _shapes(config: Config, _: int) -> Shapes:
    attention = attention_shapes(config, head_norms=config["model_type"] != "gemma2")
    return norm_shapes(config, *FOUR_NORMS.values()) | attention | mlp_shapes(config)


def _restore(parameters: Parameters, _: ModelSettings) -> None:
    parameters.change_values(r"norm\.weight", lambda weight: weight - 1)


ARCHITECTURES = {
    "gemma2": Architecture(
        {"gemma2": "Gemma2ForCausalLM"},
        FOUR_NORMS | ATTENTION | MLP,
        _gemma2,
        _shapes,
        _restore,
        overflows_float16=True,
    ),
    "gemma3": Architecture(
        {"gemma3_text": "Gemma3ForCausalLM"},
        FOUR_NORMS | ATTENTION | HEAD_NORMS | MLP,
        _gemma3,
        _shapes,
        _restore,
        overflows_float16=True,
    ),
}
