"""NVFP4 as ModelOpt and compressed-tensors store it, which differ in names and in one scale."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_backend_errors import RefusalError
from vllm_backend_ops.formats.grouped import GroupedWeight
from vllm_backend_ops.formats.nvfp4 import GROUP, encode_nvfp4
from vllm_backend_plugin.weights.schemes.integers import PIECE, matrix, require_shape, unpacked
from vllm_backend_plugin.weights.schemes.parameters import Scheme, require_finite
from vllm_backend_plugin.weights.schemes.storage import Storage


@dataclass(frozen=True)
class Nvfp4Storage(Storage):
    values: str
    """The part that holds two weights in each byte, the first in the lower half."""
    tensor_scale: str
    divides: bool = False
    """Whether the weights are divided by the scale of the tensor, and not multiplied."""

    @property
    def scheme(self) -> Scheme:
        return Scheme(GroupedWeight)

    @property
    def packed_parts(self) -> Collection[str]:
        return self.values, "weight_scale", self.tensor_scale

    def qweight(self, parts: Mapping[str, Tensor]) -> Tensor:
        values = matrix(parts, self.values, torch.uint8)
        scales = matrix(parts, "weight_scale", torch.float8_e4m3fn)
        require_shape("weights", values, len(scales), scales.shape[1] * GROUP // 2)
        if (scale := parts[self.tensor_scale].flatten().float()).numel() != 1:
            raise RefusalError(f"The linear's {self.tensor_scale} is not a single number.")
        scale = 1 / scale if self.divides else scale
        for each in (scales, scale):
            require_finite(each, "One of the linear's scales")
        pieces = zip(values.split(PIECE), scales.split(PIECE), strict=True)
        return torch.cat([encode_nvfp4(unpacked(pairs, 4), own, scale) for pairs, own in pieces])
