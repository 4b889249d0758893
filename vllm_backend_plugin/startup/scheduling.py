"""Works out how many tokens a step should take, and which prompts cannot be cut."""

from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger

from vllm_backend_models.families import find_family

# Multiply-adds that one AVX2 core does in a second of prefill.
_INT8_RATE, _FLOAT_RATE = 55e9, 22e9
_LEAST_TOKENS, _MOST_TOKENS = 64, 2048
FULL_SPEED_TOKENS = 512
"""A prefill is hardly faster in longer steps."""

logger = init_logger(f"vllm.{__name__}")


def needs_whole_prompts(model: ModelConfig) -> bool:
    family = find_family(model.hf_config)
    return family is not None and (family.prompts.whole or model.is_encoder_decoder)


def needs_whole_images(model: ModelConfig) -> bool:
    """Tells whether an image's tokens see each other, so that a step must take them all."""
    # The flag comes first, since asking the model loads its processor.
    text_only = model.multimodal_config is None or model.multimodal_config.language_model_only
    return model.is_mm_prefix_lm and not text_only and model.supports_multimodal_inputs


def cross_attention_tokens(model: ModelConfig) -> int:
    """Returns how many tokens a request keeps for its cross-attention."""
    return getattr(model.hf_config, "max_source_positions", 0) if model.is_encoder_decoder else 0


def recurrent_layers(model: ModelConfig) -> set[int]:
    kinds = getattr(model.hf_text_config, "layer_types", None) or ()
    return {i for i, kind in enumerate(kinds) if kind in ("linear_attention", "mamba", "conv")}


def layer_weights(model: ModelConfig) -> int:
    """Returns about as many weights as a token meets in one layer, with or without experts."""
    return max(12 * model.get_hidden_size() ** 2, 1)


def step_tokens(model: ModelConfig, threads: int) -> int:
    """Returns a step's token budget: about a second's work, but enough to be compute-bound."""
    per_token = layer_weights(model) * model.get_total_num_hidden_layers()
    tokens = threads * (_INT8_RATE if model.quantization else _FLOAT_RATE) / max(per_token, 1)
    return max(_LEAST_TOKENS, min(int(tokens) // 32 * 32, _MOST_TOKENS))


def lone_step_tokens(step: int) -> int:
    """Returns the budget of a request that is alone, whose longer steps hold up no stream."""
    return max(step, min(4 * step, FULL_SPEED_TOKENS))


def keep_states_in_float32(config: VllmConfig) -> None:
    """Forces float32 recurrent states, so that results do not depend on prefill chunking."""
    model, cache = config.model_config, config.cache_config
    if not (model.has_inner_state or model.is_hybrid):
        return
    if {cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype} - {"auto", "float32"}:
        logger.warning("Recurrent states are always kept in float32.")
    cache.mamba_cache_dtype = cache.mamba_ssm_cache_dtype = "float32"
