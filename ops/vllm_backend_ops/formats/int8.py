"""The formats with int8 weights and int8 inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from vllm_backend_errors import RefusalError
from vllm_backend_ops.contracts.linear import int8_embedding, int8_linear, pack_int8_weight
from vllm_backend_ops.contracts.quantize import quantize
from vllm_backend_ops.contracts.rows import scaled_add
from vllm_backend_ops.contracts.zero_points import affine_quantize, zero_point_terms
from vllm_backend_ops.formats.weight import Int8Input, Stored, Weight


def checked_rotation(tensors: Mapping[str, Tensor], inputs: int) -> int:
    """Returns the checkpoint's Hadamard block size, which must divide this rank's inputs."""
    rotation = int(tensors.get("rotation_block", 1))
    if rotation < 1 or rotation.bit_count() > 1 or inputs % rotation:
        raise RefusalError(
            f"rotation_block is {rotation}, which is no power of two that divides the layer's "
            f"{inputs} inputs on this rank. Quantize the model again, with this "
            "--tensor-parallel-size."
        )
    return rotation


@dataclass(frozen=True)
class Int8Weight(Weight):
    """An int8 weight whose inputs are quantized symmetrically, with a scale for each token."""

    format = "int8"
    stored: ClassVar = {
        "qweight": Stored(torch.int8, ("outputs", "inputs"), optional=False),
        "per_channel_scale": Stored(torch.float32, ("outputs",), optional=False),
        "weight_zero_point": Stored(torch.int8, ("outputs",)),
        "smooth": Stored(torch.float32, ("inputs",)),
        "scale_to_int": Stored(torch.float32, ("inputs",)),
        "mean_input": Stored(torch.float32, ("inputs",)),
        "mean_output": Stored(torch.float32, ("outputs",)),
        "rotation_block": Stored(torch.int32, ()),
        "input_scale": Stored(torch.float32, ()),
        "input_zero_point": Stored(torch.int8, ()),
    }

    packed: Tensor
    scales: Tensor
    smooth: Tensor
    rotation: int
    zeros: Tensor | None = None
    sums: Tensor | None = None
    """Each output's sum of weights. This and `zeros` are None if neither side has a zero point."""

    @classmethod
    def pack(cls, qweight: Tensor) -> Tensor:
        return pack_int8_weight(qweight)

    @classmethod
    def load(cls, tensors: Mapping[str, Tensor], inputs: range) -> Weight:
        rotation, scales = checked_rotation(tensors, len(inputs)), tensors["per_channel_scale"]
        smooth = tensors.get("smooth", tensors.get("scale_to_int", scales.new_ones(len(inputs))))
        if (step := tensors.get("input_scale")) is not None:
            if not (1 / step).isfinite():
                raise RefusalError("input_scale is 0. Quantize the model again.")
            scales, smooth = scales * step, smooth / step
        weight = cls(tensors["qweight"], scales, smooth, rotation)._with_zero_points(tensors)
        return CentredWeight.around(weight, tensors)

    def _with_zero_points(self, tensors: Mapping[str, Tensor]) -> Weight:
        return self._with_sums(tensors) if "weight_zero_point" in tensors else self

    def _with_sums(self, tensors: Mapping[str, Tensor]) -> Weight:
        unit, ones = torch.ones_like(self.scales), torch.ones_like(self.smooth, dtype=torch.int8)
        sums = int8_linear(ones[None], unit[:1], self.packed, unit)[0]
        return replace(self, zeros=tensors.get("weight_zero_point", 0 * unit).float(), sums=sums)

    @property
    def int8_input(self) -> Int8Input | None:
        return Int8Input(self.smooth, self.rotation)

    def linear(
        self, x: Tensor, x_scales: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        dtype, x_zeros = torch.float32, None
        if x_scales is None:
            dtype, (x, x_scales, x_zeros) = x.dtype, self._quantized(x)
        if self.zeros is not None and self.sums is not None:
            own = self.scales, self.zeros, self.sums
            residual = zero_point_terms(x, x_scales, x_zeros, *own, residual)
        return int8_linear(x, x_scales, self.packed, self.scales, bias, residual, dtype)

    def _quantized(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        return *quantize(x, self.smooth, self.rotation), None

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return int8_embedding(ids, self._table, self.scales, self.smooth, self.rotation, dtype)

    @cached_property
    def _table(self) -> Tensor:
        """The weight in the layout that `int8_embedding` reads.

        A backend may have its own packing but no embedding kernel. The reference then needs the
        plain matrix, which a product with the identity recovers.
        """
        if int8_embedding.has_kernel or not pack_int8_weight.has_kernel:
            return self.packed
        unit = torch.ones_like(self.scales)
        identity = torch.eye(len(self.smooth), dtype=torch.int8, device=unit.device)
        columns = (
            int8_linear(x, unit.new_ones(len(x)), self.packed, unit) for x in identity.split(64)
        )
        return torch.cat([each.to(torch.int8) for each in columns]).T.contiguous()


@dataclass(frozen=True)
class AffineInt8Weight(Int8Weight):
    """An int8 weight whose inputs have a static scale, or are quantized asymmetrically."""

    format = "affine_int8"

    static_zero: int | None = None

    def _with_zero_points(self, tensors: Mapping[str, Tensor]) -> Weight:
        if not tensors.keys() & {"scale_to_int", "input_scale"}:
            return self._with_sums(tensors)
        static = replace(self, static_zero=int(tensors.get("input_zero_point", 0)))
        has_zeros = tensors.keys() & {"weight_zero_point", "input_zero_point"}
        return static._with_sums(tensors) if has_zeros else static

    @property
    def int8_input(self) -> None:
        return None

    def _quantized(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        return affine_quantize(x, self.smooth, self.rotation, self.static_zero)


@dataclass(frozen=True)
class CentredWeight(Weight):
    """Wraps a quantized weight so that its inputs are centred, which lowers rounding error.

    The mean input is subtracted before quantization, and its exact product is added afterwards.
    """

    inner: Weight
    mean_input: Tensor
    mean_output: Tensor

    @classmethod
    def around(cls, weight: Weight, tensors: Mapping[str, Tensor]) -> Weight:
        """Wraps the weight if the checkpoint's tensors have its means."""
        if "mean_input" not in tensors:
            return weight
        return cls(weight, tensors["mean_input"], tensors["mean_output"])

    def linear(
        self, x: Tensor, x_scales: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        offset = self.mean_output
        if bias is not None:
            offset = scaled_add(offset[None], 1, bias[None])[0]
        centred = scaled_add(x.float(), 1, self.mean_input.expand(len(x), -1), -1)
        return self.inner.linear(centred, None, offset, residual).to(x.dtype)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return self.inner.rows(ids, dtype)
