"""Makes `--hf-overrides` take effect where a config has already derived values from a key.

vLLM sets each override on the finished config. That replaces all of `rope_parameters`, and does
nothing for a key that transformers reads only as it builds the config.
"""

from typing import Any

from transformers import PreTrainedConfig
from vllm.transformers_utils.config import is_rope_parameters_nested, patch_rope_parameters

from vllm_backend_errors import RefusalError

_ROTARY_KEYS = "rope_scaling", "rope_parameters"
# These say how the model was trained, so they hold under any scaling.
_TRAINED_KEYS = "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"


def apply_rotary_overrides(config: PreTrainedConfig, overrides: dict[str, Any]) -> dict[str, Any]:
    """Merges the rotary's overrides into the text model's `config`, and returns the others."""
    if not getattr(config, "rope_parameters", None):
        return overrides
    others = {}
    for key, value in overrides.items():
        if key in _ROTARY_KEYS and value:
            config.rope_parameters = _merged(config.rope_parameters, value)
            patch_rope_parameters(config)
        else:
            others[key] = apply_rotary_overrides(config, value) if key == "text_config" else value
    return others


def _merged(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    if is_rope_parameters_nested(stored):
        if not given.keys() <= stored.keys():
            raise RefusalError(
                "This model has a rotary for each type of layer, so in --hf-overrides put the "
                f"rope_parameters under {' or '.join(stored)}."
            )
        return stored | {kind: _merged(stored[kind] or {}, given[kind]) for kind in given}
    if given.get("rope_type", given.get("type")) in (None, stored.get("rope_type")):
        return stored | given
    return {key: stored[key] for key in _TRAINED_KEYS if key in stored} | given


def rederive_after_overrides(config: PreTrainedConfig, overrides: dict[str, Any]) -> None:
    """Carries each plain override into what the text model's `config` has derived from it."""
    overrides = overrides | overrides.get("text_config", {})
    for key in _ROTARY_KEYS:
        if key in overrides and not overrides[key]:
            raise RefusalError(
                f"--hf-overrides empties {key}, which holds the model's rope_theta too. To turn "
                'scaling off, set it to {"rope_type": "default"}.'
            )
    trained = {key: overrides[key] for key in _TRAINED_KEYS if key in overrides}
    if trained and getattr(config, "rope_parameters", None):
        config.rope_parameters = _merged(config.rope_parameters, trained)
    if overrides.keys() & {"use_sliding_window", "max_window_layers"}:
        _rederive_windows(config, overrides)


def _rederive_windows(config: Any, overrides: dict[str, Any]) -> None:
    """Recomputes Qwen's window and `layer_types` from `use_sliding_window`, `max_window_layers`."""
    switch = overrides.get("use_sliding_window", getattr(config, "use_sliding_window", None))
    if switch is None:
        return
    window = overrides.get("sliding_window", getattr(config, "sliding_window", None))
    if switch and not window:
        raise RefusalError(
            "--hf-overrides sets use_sliding_window, so it needs sliding_window too."
        )
    config.sliding_window = window if switch else None
    if getattr(config, "layer_types", None) and "layer_types" not in overrides:
        first = overrides.get("max_window_layers", getattr(config, "max_window_layers", 0))
        config.layer_types = [
            "sliding_attention" if switch and index >= first else "full_attention"
            for index in range(config.num_hidden_layers)
        ]
