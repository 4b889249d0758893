"""compressed-tensors' integers where our int8 formats cannot hold them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.weights.schemes.integers import (
    PIECE,
    Integers,
    IntegerStorage,
    for_each_output,
    matrix,
    require_shape,
    unpacked,
)


@dataclass(frozen=True)
class CompressedStorage(IntegerStorage):
    group_index = "weight_g_idx"

    symmetric: bool = True
    in_words: bool = True
    """Whether the values are packed in int32 words. Otherwise each is an int8."""

    @property
    def packed_parts(self) -> Collection[str]:
        values = ["weight_packed", "weight_shape"] if self.in_words else ["weight"]
        return [*values, "weight_scale", *([] if self.symmetric else ["weight_zero_point"])]

    def read(self, parts: Mapping[str, Tensor]) -> Integers:
        if self.in_words:
            words = matrix(parts, "weight_packed", torch.int32)
            require_shape("dimensions", parts["weight_shape"], 2)
            outputs, inputs = parts["weight_shape"].tolist()
            require_shape("words", words, outputs, -(-inputs * self.bits // 32))
            codes = (unpacked(piece, self.bits)[:, :inputs] for piece in words.split(PIECE))
        else:
            outputs, inputs = (values := matrix(parts, "weight", torch.int8)).shape
            codes = (self._codes(piece) for piece in values.split(PIECE))
        scales = for_each_output(parts["weight_scale"], outputs)
        return Integers(outputs, inputs, codes, scales, self._zeros(parts, outputs))

    def _zeros(self, parts: Mapping[str, Tensor], outputs: int) -> Tensor | None:
        if (zeros := parts.get("weight_zero_point")) is None:
            return None
        if zeros.dtype == torch.int32:  # These share words along the outputs.
            return unpacked(matrix(parts, "weight_zero_point").T, self.bits).T[:outputs]
        return self._codes(for_each_output(zeros, outputs))

    def _codes(self, values: Tensor) -> Tensor:
        middle = 2 ** (self.bits - 1)
        if values.dtype != torch.int8 or values.min() < -middle or values.max() > middle - 1:
            raise RefusalError(f"The linear holds values that are not {self.bits}-bit integers.")
        return values.view(torch.uint8) + middle
