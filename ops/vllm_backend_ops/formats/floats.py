"""The formats that take float inputs: float weights, and weight-only int8."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from vllm_backend_ops.contracts.linear import linear, weight_only_linear
from vllm_backend_ops.formats.weight import Stored, Weight


@dataclass(frozen=True)
class FloatWeight(Weight):
    format = "float"

    values: Tensor

    def linear(self, x: Tensor, x_scales: Tensor | None, *addends: Tensor | None) -> Tensor:
        return linear(x, self.values, *addends)


@dataclass(frozen=True)
class WeightOnly(Weight):
    """An int8 weight with scales in groups, dequantized as it multiplies float inputs (W8A16)."""

    format = "weight_only"
    stored: ClassVar = {
        "qweight": Stored(torch.int8, ("outputs", "inputs"), optional=False),
        "per_channel_scale": Stored(torch.float32, ("outputs", "groups"), optional=False),
        "weight_zero_point": Stored(torch.int8, ("outputs", "groups")),
    }

    values: Tensor
    scales: Tensor
    zeros: Tensor | None

    @classmethod
    def load(cls, tensors: Mapping[str, Tensor], inputs: range) -> Weight:
        values, zeros = tensors["qweight"], tensors.get("weight_zero_point")
        scales = tensors["per_channel_scale"].view(len(values), -1)
        return cls(values, scales, None if zeros is None else zeros.view_as(scales))

    def linear(self, x: Tensor, x_scales: Tensor | None, *addends: Tensor | None) -> Tensor:
        return weight_only_linear(x, self.values, self.scales, self.zeros, *addends)
