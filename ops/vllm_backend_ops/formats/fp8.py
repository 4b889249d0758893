"""The fp8 format: e4m3 weights, dequantized as they multiply float inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_ops.contracts.linear import linear
from vllm_backend_ops.formats.weight import Stored, Weight
from vllm_backend_ops.op import op

_PANEL = 64


def pack_fp8(qweight: Tensor) -> Tensor:
    """Turns [outputs, inputs] bytes into int8 [panels, inputs, 64], which every backend reads."""
    padded = functional.pad(qweight.view(torch.int8), (0, 0, 0, -len(qweight) % _PANEL))
    return padded.unflatten(0, (-1, _PANEL)).transpose(1, 2).contiguous()


def _output(x: Tensor, _: Tensor, weight_scales: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight_scales.shape[1])


@op(outputs=_output)
def fp8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    group_size: int,
    first_input: int = 0,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`linear`, on finite e4m3 values from `pack_fp8`, times float32 scales of [groups, outputs].

    `x` begins at `first_input` in the first group, and may end inside the last.
    """
    values = weight.view(torch.float8_e4m3fn).float().transpose(1, 2).flatten(0, 1)
    groups = (torch.arange(x.shape[1], device=x.device) + first_input) // group_size
    weights = values[: weight_scales.shape[1]] * weight_scales[groups].T
    return linear.reference(x, weights, bias, residual)


@dataclass(frozen=True)
class Fp8Weight(Weight):
    """An e4m3 weight, with a scale for each output and each group of inputs."""

    format = "fp8"
    stored: ClassVar = {
        "qweight": Stored(torch.uint8, ("outputs", "inputs"), optional=False),
        "per_channel_scale": Stored(torch.float32, ("outputs", "groups"), optional=False),
        "group_size": Stored(torch.int32, ()),
    }

    panels: Tensor
    scales: Tensor
    group_size: int
    first_input: int

    @classmethod
    def pack(cls, qweight: Tensor) -> Tensor:
        return pack_fp8(qweight)

    @classmethod
    def load(cls, tensors: Mapping[str, Tensor], inputs: range) -> Weight:
        scales, size = tensors["per_channel_scale"], int(tensors.get("group_size", len(inputs)))
        # The parameter becomes a view of the transposed scales, so that they are held once.
        scales.data = scales.data.view(len(scales), -1).T.contiguous().T
        return cls(tensors["qweight"], scales.data.T, size, inputs.start % size)

    def linear(self, x: Tensor, x_scales: Tensor | None, *addends: Tensor | None) -> Tensor:
        return fp8_linear(x, self.panels, self.scales, self.group_size, self.first_input, *addends)
