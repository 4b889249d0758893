"""Keeps the context within the positions that the model's rotary table will hold."""

from typing import Any

from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_backend_errors import RefusalError
from vllm_backend_models.families import find_family

logger = init_logger(f"vllm.{__name__}")


def fit_rotary_to_context(model: ModelConfig, length: int, asked_for: bool) -> int:
    """Returns the context, of `length` tokens or fewer, and changes the config to cover it.

    A length that the user `asked_for` is covered or refused, and never shortened.
    """
    config = model.hf_text_config
    rotaries = list(iter_rope_parameters(config))
    for rotary in rotaries:
        # Only vLLM's own classes build YaRN's table ahead of time.
        if rotary["rope_type"] == "yarn" and not model.using_transformers_backend():
            length = _within_yarn(rotary, length, asked_for)

    dynamic = [rotary for rotary in rotaries if rotary["rope_type"] == "dynamic"]
    trained = getattr(config, "max_position_embeddings", length)
    if not dynamic or length <= trained:
        return length
    growing = [rotary for rotary in dynamic if "alpha" not in rotary]  # alpha fixes the base
    if growing and not asked_for:
        logger.info(
            "The context is %d tokens, in which dynamic rotary scaling changes nothing. "
            "--max-model-len can raise it to %d, and then scales every request.",
            trained,
            length,
        )
        return trained
    for rotary in growing:
        _freeze_dynamic_base(rotary, length, trained, model.get_head_size())
    config.max_position_embeddings = length
    return length


def _within_yarn(rotary: dict[str, Any], length: int, asked_for: bool) -> int:
    reach = int(rotary["original_max_position_embeddings"] * rotary["factor"])
    if length > reach and asked_for:
        raise RefusalError(
            f"--max-model-len is {length}, but YaRN's factor times its "
            f"original_max_position_embeddings is {reach}. Lower the one, or raise the factor "
            "with --hf-overrides."
        )
    return min(length, reach)


def _freeze_dynamic_base(rotary: dict[str, Any], length: int, trained: int, head_size: int) -> None:
    """Turns dynamic scaling into the plain rotary that it gives a sequence of `length` tokens.

    A base that grew with the sequence would not fit the cached keys, and would follow the batch.
    """
    factor, trained = rotary.pop("factor"), rotary.pop("max_trained_positions", trained)
    width = int(head_size * rotary.get("partial_rotary_factor", 1))
    rotary["rope_theta"] *= (factor * length / trained - (factor - 1)) ** (width / (width - 2))
    rotary["rope_type"] = "default"
    rotary.pop("type", None)


def within_positions(model: ModelConfig, length: int, asked_for: bool) -> int:
    """Limits the context to an encoder's position embeddings, of which RoBERTa skips the first."""
    config, family = model.hf_text_config, find_family(model.hf_config)
    if not (family and family.summed_embeddings and family.summed_embeddings.positions):
        return length
    if getattr(config, "position_embedding_type", "absolute") != "absolute":
        return length
    unused = config.pad_token_id + 1 if family.summed_embeddings.after_padding else 0
    most = getattr(config, "max_position_embeddings", length) - unused
    if asked_for and length > most:
        raise RefusalError(f"{model.model} has positions for {most} tokens. Lower --max-model-len.")
    return min(length, most)
