"""The `gemma2` architecture."""

from vllm_backend_models.gguf.architecture import Architecture, usual_config
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, MLP, NEWER_NORMS

FOUR_NORMS = NEWER_NORMS | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def query_scalar(settings: ModelSettings, config: Config, layers_of_27b: int) -> Config:
    """Infers `query_pre_attn_scalar`, which GGUF lacks. It is the head size, except in the 27B."""
    share = config["hidden_size"] // config["num_attention_heads"]
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = share if is_27b else config["head_dim"]
    settings.assume(f"query_pre_attn_scalar is {scalar}")
    return {"query_pre_attn_scalar": scalar}


def _config(settings: ModelSettings) -> Config:
    config = usual_config(settings)
    return config | {
        **query_scalar(settings, config, layers_of_27b=46),
        "sliding_window": settings.size("attention.sliding_window", 4096),
        "attn_logit_softcapping": settings.above(0, "attn_logit_softcapping"),
        "final_logit_softcapping": settings.above(0, "final_logit_softcapping"),
    }


def restore_norms(parameters: Parameters, _: ModelSettings) -> None:
    """Subtracts the 1 that the converter adds to each norm's weight."""
    parameters.change_values(r"norm\.weight", lambda weight: weight - 1)


ARCHITECTURES = {
    "gemma2": Architecture(
        {"gemma2": "Gemma2ForCausalLM"},
        FOUR_NORMS | ATTENTION | MLP,
        _config,
        restore_norms,
        overflows_float16=True,
    )
}
