"""Keeps a config that claims a huge context, as some do for "no limit", within memory.

vLLM builds its tables for all of a config's positions, and only then fits the context to the cache.
"""

from typing import Any

from vllm.config import ModelConfig
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_backend_errors import RefusalError

_LONGEST_DEFAULT = 1 << 20
_MOST_POSITIONS = 1 << 24  # It is beyond any model's, and a table of it takes gigabytes.
_TRAINED = "original_max_position_embeddings"

Rotary = dict[str, Any]


def within_memory(model: ModelConfig, length: int, asked_for: bool) -> int:
    """Returns the context, and shortens the config's positions if they are far beyond it."""
    config = model.hf_text_config
    rotaries = list(iter_rope_parameters(config))
    positions = getattr(config, "max_position_embeddings", None) or length
    if positions > _LONGEST_DEFAULT and rotaries and not _scales_by_length(rotaries, positions):
        usual = max(1, int(_LONGEST_DEFAULT / max(map(_stretch, rotaries))))
        positions = min(positions, max(usual, length) if asked_for else usual)
        config.max_position_embeddings = positions
        for rotary in rotaries:
            if rotary["rope_type"] == "longrope":
                rotary[_TRAINED] = positions
    rows = max((_table_rows(each, positions) for each in rotaries), default=0)
    if rows > _MOST_POSITIONS:
        raise RefusalError(
            f"The rotary's table would have {rows:.3g} positions, which is more than memory holds. "
            "Lower --max-model-len, or correct max_position_embeddings and the rope_parameters "
            "with --hf-overrides."
        )
    return length if asked_for or length <= _LONGEST_DEFAULT else min(positions, _LONGEST_DEFAULT)


def _scales_by_length(rotaries: list[Rotary], positions: int) -> bool:
    """Tells whether LongRoPE derives its magnitude from `positions`, as it does past training's."""
    return any(x["rope_type"] == "longrope" and x.get(_TRAINED, 0) < positions for x in rotaries)


def _stretch(rotary: Rotary) -> float:
    return (rotary.get("factor") or 1) if rotary["rope_type"] == "linear" else 1


def _table_rows(rotary: Rotary, positions: int) -> float:
    if "yarn" in rotary["rope_type"]:
        return rotary.get(_TRAINED, positions) * (rotary.get("factor") or 1)
    if rotary["rope_type"] == "longrope":
        return max(positions, rotary.get(_TRAINED, 0))
    return positions * _stretch(rotary)
