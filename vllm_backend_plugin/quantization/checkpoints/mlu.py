"""vllm-mlu's WeightOnly, and the settings that its SmoothQuant and ours have in common with it."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from vllm_backend_ops.formats.floats import WeightOnly
from vllm_backend_plugin.quantization.checkpoints.config import (
    QuantizedConfig,
    UnsupportedSchemeError,
)
from vllm_backend_plugin.quantization.loading.parameters import Scheme

# The one value of each that we have kernels for. It is also what an absent key means.
_SUPPORTED = {
    "bits": 8,
    "weight_precision": "int8",
    "activation_precision": "int8",
    "group_size": 1,
    "experts_weight_bits": 8,
    "expert_weight_precision": "int8",
    "expert_activation_precision": "int8",
}
# These name the format or tell how the checkpoint was made, or matter only with groups.
_WITHOUT_EFFECT = {
    "quant_method",
    "quant_mode",
    "measured_mean_kl",
    "smooth_value",
    "scale_dtype",
    "version",
    "model_type",
    "model_name",
    "producer",
    "transformers_version",
    "only_expert_per_group",
}


def check_keys(settings: dict[str, Any], format_name: str, read: Collection[str] = ()) -> None:
    """Refuses what we cannot compute, and any key that is set but is neither known nor `read`."""
    for key, supported in _SUPPORTED.items():
        if key not in read and settings.get(key) not in (None, supported):
            raise UnsupportedSchemeError(f"{format_name} with {key} {settings[key]!r}")
    if unknown := unknown_keys(settings, read):
        raise ValueError(
            f"{format_name} has no setting {' or '.join(unknown)} that vllm-backend-plugin knows, "
            "and ignoring one could give wrong answers. If it only tells how the checkpoint was "
            "made, remove it."
        )


def unknown_keys(settings: dict[str, Any], read: Collection[str] = ()) -> list[str]:
    known = {*_SUPPORTED, *_WITHOUT_EFFECT, *read}
    return [key for key, value in settings.items() if value and key not in known]


# vllm-mlu's WeightOnly passes over these, since its inputs stay in float.
_OF_INT8_INPUTS = (
    "input_quant_method",
    "activation_precision",
    "expert_activation_precision",
    "force_use_weightonly_except_expert",
)


class WeightOnlyConfig(QuantizedConfig):
    stored_names: ClassVar[Mapping[str, str]] = {"per_channel_scale": "scales"}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        check_keys(config, "WeightOnly", _OF_INT8_INPUTS)
        return cls()

    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        return None if is_head else Scheme(WeightOnly)
