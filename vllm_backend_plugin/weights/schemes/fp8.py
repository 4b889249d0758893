"""Weights in fp8, with a scale for the tensor, for each output or for each block."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from vllm_backend_errors import RefusalError
from vllm_backend_ops.formats.fp8 import Fp8Weight
from vllm_backend_plugin.weights.schemes.config import UnsupportedSchemeError
from vllm_backend_plugin.weights.schemes.inferred import InferredConfig
from vllm_backend_plugin.weights.schemes.parameters import Scheme
from vllm_backend_plugin.weights.schemes.storage import NamedTensors, Storage

# The weight is multiplied by either, despite the second's name.
_SCALES = "weight_scale", "weight_scale_inv"
# Inputs and the KV cache stay in float, so nothing needs these.
_OF_ACTIVATIONS = ("input", "activation", "act", "output", "q", "k", "v", "kv", "prob")
UNUSED_PARTS = frozenset(
    f"{whose}_{what}" for whose in _OF_ACTIVATIONS for what in ("scale", "zero_point")
)


@dataclass(frozen=True)
class Fp8Storage(Storage):
    packed_parts = ("weight",)

    block: tuple[int, ...] | None = None
    """The outputs and inputs that share a scale, unless whole rows do."""

    def __post_init__(self) -> None:
        if self.block is not None and (len(self.block) != 2 or min(self.block) < 1):
            raise UnsupportedSchemeError(f"fp8 in blocks of {list(self.block)}")

    @property
    def scheme(self) -> Scheme:
        if self.block is None:
            return Scheme(Fp8Weight)
        outputs, inputs = self.block
        return Scheme(Fp8Weight, frozenset(["group_size"]), inputs, padding=outputs)

    def qweight(self, parts: Mapping[str, Tensor]) -> Tensor:
        if (weight := parts["weight"]).dtype != torch.float8_e4m3fn:
            raise RefusalError(f"Its type is {weight.dtype}, not {torch.float8_e4m3fn}.")
        return weight.view(torch.uint8)

    def translate(self, part: str, tensor: Tensor) -> NamedTensors:
        if part not in _SCALES:
            yield part, tensor
            return
        scales = tensor.float() if tensor.dtype == torch.float8_e8m0fnu else tensor
        if self.block is None:
            yield "per_channel_scale", scales
        else:
            yield "per_channel_scale", scales.repeat_interleave(self.block[0], dim=0)
            yield "group_size", torch.tensor([self.block[1]], dtype=torch.int32)

    def missing(self, parts: Collection[str]) -> list[str]:
        has_scale = any(part in parts for part in _SCALES)
        return super().missing(parts) + ([] if has_scale else [" or ".join(_SCALES)])


class Fp8Config(InferredConfig):
    flags = ("fp8",)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if "weight_scale_semantics" in config:  # Its tensors have the usual names.
            raise UnsupportedSchemeError("GPTQModel's fp8, whose scales divide the weights")
        for key in ("fmt", "store_dtype", "expert_dtype"):
            if config.get(key) not in (None, "e4m3", "fp8"):
                raise UnsupportedSchemeError(f"fp8 with {key} {config[key]!r}")
        block = config.get("weight_block_size")
        return cls(Fp8Storage(None if block is None else tuple(block)))

    def translated(self, name: str, tensor: Tensor) -> tuple[str, Tensor] | None:
        return None if name.rpartition(".")[2] in UNUSED_PARTS else (name, tensor)
