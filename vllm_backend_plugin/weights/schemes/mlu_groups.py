"""vllm-mlu's integers where our int8 formats cannot hold them: in groups, or in 4 bits."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vllm_backend_plugin.weights.schemes.integers import (
    PIECE,
    Integers,
    IntegerStorage,
    for_each_output,
    matrix,
    unpacked,
)
from vllm_backend_plugin.weights.schemes.parameters import Scheme
from vllm_backend_plugin.weights.schemes.storage import NamedTensors


@dataclass(frozen=True)
class MluStorage(IntegerStorage):
    """vllm-mlu's two's complement layout. In 4 bits, the even input is a byte's lower half."""

    scales: str = "scales"
    factor: str | None = None
    """The part that is multiplied into the input."""

    @property
    def scheme(self) -> Scheme:
        return replace(super().scheme, tensors=frozenset(["smooth"] if self.factor else []))

    @property
    def packed_parts(self) -> Collection[str]:
        return "qweight", self.scales

    def read(self, parts: Mapping[str, Tensor]) -> Integers:
        values, sign = matrix(parts, "qweight", torch.int8), 2 ** (self.bits - 1)
        outputs, inputs = len(values), values.shape[1] * 8 // self.bits
        codes = (unpacked(piece, self.bits) ^ sign for piece in values.split(PIECE))
        return Integers(outputs, inputs, codes, for_each_output(parts[self.scales], outputs))

    def translate(self, part: str, tensor: Tensor) -> NamedTensors:
        yield "smooth" if part == self.factor else part, tensor

    def missing(self, parts: Collection[str]) -> list[str]:
        lacks_factor = self.factor is not None and self.factor not in parts
        return super().missing(parts) + ([str(self.factor)] if lacks_factor else [])
