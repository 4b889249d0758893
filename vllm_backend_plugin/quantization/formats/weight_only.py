"""vllm-mlu's WeightOnly."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from vllm_backend_plugin.quantization.config import Int8Config, UnsupportedSchemeError
from vllm_backend_plugin.quantization.scheme import Scheme


class WeightOnlyConfig(Int8Config):
    stored_names: ClassVar[Mapping[str, str]] = {"per_channel_scale": "scales"}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        for key, supported in {"bits": 8, "weight_precision": "int8", "group_size": 1}.items():
            if config.get(key, supported) != supported:
                raise UnsupportedSchemeError(f"WeightOnly with {key} {config[key]!r}")
        return cls()

    def scheme_of(self, name: str, is_head: bool) -> Scheme | None:
        return None if is_head else Scheme(inputs=None)
