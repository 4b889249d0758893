"""The `quantization_config` of a checkpoint. docs/quantization.md describes the format."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, Self

import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_backend_plugin.quantization.method import SmoothQuantLinearMethod

METHOD = "smoothquant"
FORMAT_VERSION = 1
# Not "SmoothQuant", so that a loader which knows no rotation refuses the checkpoint.
ROTATED = "RotatedSmoothQuant"

_SCHEME = {
    "quant_method": METHOD,
    "quant_mode": ROTATED,
    "format_version": FORMAT_VERSION,
    "input_quant_method": "per_token",
    "weight_precision": "int8",
    "activation_precision": "int8",
    "group_size": 1,
}


class SmoothQuantConfig(QuantizationConfig):
    input_quant_method = "per_token"

    def __init__(self, float_modules: Sequence[str] = ()) -> None:
        """`float_modules` are shell-style patterns for the layers that are not quantized."""
        super().__init__()
        self.float_modules = list(float_modules)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        for key, expected in _SCHEME.items():
            if config.get(key) != expected:
                raise ValueError(
                    f"The checkpoint's quantization_config has {key} {config.get(key)!r}, but this "
                    f"release reads only {expected!r}. Upgrade vllm-backend-plugin, or serve the "
                    "float checkpoint with --quantization smoothquant."
                )
        return cls(config.get("float_modules", ()))

    def to_dict(self) -> dict[str, Any]:
        return _SCHEME | {"float_modules": self.float_modules}

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if not isinstance(layer, LinearBase | ParallelLMHead):
            return None
        if not any(fnmatchcase(prefix, pattern) for pattern in self.float_modules):
            return SmoothQuantLinearMethod()
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # naming any would make vLLM refuse float checkpoints


def is_smoothquant(quant_config: QuantizationConfig | None) -> bool:
    """Whether weights and activations are both int8, with or without rotation."""
    return isinstance(quant_config, SmoothQuantConfig)


def is_per_token_smoothquant(quant_config: QuantizationConfig | None) -> bool:
    """`is_smoothquant`, with an activation scale for each token."""
    return (
        isinstance(quant_config, SmoothQuantConfig)
        and quant_config.input_quant_method == "per_token"
    )
