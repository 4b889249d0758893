"""vllm-mlu's WeightOnly, and the settings that its SmoothQuant and ours have in common with it."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from vllm_backend_errors import RefusalError
from vllm_backend_ops.formats.floats import WeightOnly
from vllm_backend_plugin.weights.schemes.config import QuantizedConfig, UnsupportedSchemeError
from vllm_backend_plugin.weights.schemes.mlu_groups import MluStorage
from vllm_backend_plugin.weights.schemes.parameters import Scheme
from vllm_backend_plugin.weights.schemes.storage import Storage

# The one value of each that we take, unless a format reads the key. An absent key means this too.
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
    "measured_least_cosine",
    "measured_largest_change",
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
        raise RefusalError(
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
_OF_WEIGHTS = "bits", "weight_precision", "group_size"


class WeightOnlyConfig(QuantizedConfig):
    stored_names: ClassVar[Mapping[str, str]] = {"per_channel_scale": "scales"}

    def __init__(self, bits: int = 8, group_size: int = 1) -> None:
        super().__init__()
        size = None if group_size == 1 else group_size
        self.weight_bits = bits
        self._storage = MluStorage(bits, size) if bits != 8 or size else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        bits = config.get("bits") or 8
        if (precision := config.get("weight_precision")) not in (None, f"int{bits}"):
            raise UnsupportedSchemeError(
                f"{bits}-bit WeightOnly with weight_precision {precision!r}"
            )
        check_keys(config, "WeightOnly", (*_OF_INT8_INPUTS, *_OF_WEIGHTS))
        return cls(bits, config.get("group_size") or 1)

    def storage_of(self, module: str) -> Storage | None:
        return self._storage

    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        if is_head:
            return None
        return self._storage.scheme if self._storage else Scheme(WeightOnly)
