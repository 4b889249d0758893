"""The sampling defaults of a GGUF model, which llama.cpp reads from `general.sampling.*`."""

import math
import re
from typing import Any

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.model import GgufModel

_PREFIX = "general.sampling."
# In the order in which vLLM applies them: each key, vLLM's name, and the value that does nothing.
_SAMPLERS = {
    "penalties": ("penalty_repeat", "repetition_penalty", 1),
    "temperature": ("temp", "temperature", 1),
    "minp": ("min_p", "min_p", 0),
    "topk": ("top_k", "top_k", 0),
    "topp": ("top_p", "top_p", 1),
}
_ALIASES = {"temp": "temperature", "nucleus": "topp"}


def sampling_defaults(model: GgufModel) -> dict[str, Any]:
    """Returns the file's sampling defaults under vLLM's names, and within its ranges."""
    stored = {ours: _number(model, key) for key, ours, _ in _SAMPLERS.values()}
    defaults = {name: value for name, value in stored.items() if value is not None}
    # In llama.cpp, a value below zero does what zero does, and a top_p above one what one does.
    defaults = {name: max(value, 0) for name, value in defaults.items()}
    if "top_k" in defaults:
        defaults["top_k"] = int(defaults["top_k"])
    for name in defaults.keys() & {"top_p", "min_p"}:
        defaults[name] = min(defaults[name], 1)
    if defaults.get("top_p") == 0:  # It keeps the best token alone.
        defaults |= {"top_p": 1, "top_k": 1}

    listed = _sequence(model)
    for sampler, (_, ours, neutral) in _SAMPLERS.items():
        if ours in defaults and listed is not None and sampler not in listed:
            defaults[ours] = neutral
    if _number(model, "penalty_last_n") == 0:
        defaults.pop("repetition_penalty", None)
    return defaults


def require_vllm_sampling(model: GgufModel) -> None:
    """Refuses defaults that ask for a way of sampling which vLLM lacks."""
    defaults, listed = sampling_defaults(model), _sequence(model)
    active = [
        x for x, (_, ours, neutral) in _SAMPLERS.items() if defaults.get(ours, neutral) != neutral
    ]
    lacking = {
        "mirostat": _number(model, "mirostat"),
        "xtc_probability": _number(model, "xtc_probability") and "xtc" in (listed or ["xtc"]),
        "penalty_last_n": "penalties" in active and (_number(model, "penalty_last_n") or 0) > 0,
        "penalty_repeat": defaults.get("repetition_penalty") == 0,
        "temp": defaults.get("temperature", 0) > 2,
        "sequence": listed and [each for each in listed if each in active] != active,
    }
    if key := next((key for key, is_asked in lacking.items() if is_asked), None):
        raise RefusalError(
            f"{model.path} sets {_PREFIX}{key} to {model.metadata[_PREFIX + key]}, and vLLM cannot "
            "sample so. Pass --generation-config vllm, and give your own defaults in "
            "--override-generation-config."
        )


def _number(model: GgufModel, key: str) -> float | None:
    value = model.metadata.get(_PREFIX + key)
    if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
        raise model.invalid(_PREFIX + key, "a number")
    return value


def _sequence(model: GgufModel) -> list[str] | None:
    """Lists the samplers that are in use, if the file does."""
    names = re.sub(r"[-_ ]", "", model.setting(f"{_PREFIX}sequence", str, "").lower())
    return [_ALIASES.get(name, name) for name in names.split(";")] if names else None
