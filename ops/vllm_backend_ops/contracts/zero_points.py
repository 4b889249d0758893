"""Quantization and zero-point corrections for static and asymmetric int8."""

from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.contracts.quantize import quantized_like, rotate
from vllm_backend_ops.op import op


def _affine_outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    values, scales = quantized_like(x)
    return values, scales, scales.new_empty(scales.shape)


@op(outputs=_affine_outputs)
def affine_quantize(
    x: Tensor, smooth: Tensor | None = None, rotation: int = 1, static_zero: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Asymmetric `quantize` to -128..127. Returns values, scales and float32 zero points.

    With `static_zero`, `smooth` already measures x in steps: the scales are 1, and what lies
    outside the range is clamped. Without it, each token's own range, with 0 in it, is used.
    """
    if static_zero is not None and not -128 <= static_zero <= 127:
        raise ValueError("static_zero must be from -128 to 127")
    rotated = rotate(x.float() if smooth is None else x.float() * smooth.float(), rotation)
    lowest, highest = rotated.amin(dim=-1).clamp(max=0), rotated.amax(dim=-1).clamp(min=0)
    if static_zero is None:
        scales = ((highest - lowest) / 255).clamp(min=torch.finfo(torch.float32).tiny)
        zeros = (-lowest / scales).round() - 128
    else:
        scales, zeros = 1 + 0 * lowest + 0 * highest, torch.full_like(lowest, static_zero)
    values = (rotated / scales[:, None]).round() + zeros[:, None]
    return values.clamp(-128, 127).to(torch.int8), scales, zeros


def _terms_output(
    x: Tensor, x_scales: Tensor, x_zeros: Any, weight_scales: Tensor, *_: Any
) -> Tensor:
    return x_scales.new_empty(x.shape[0], weight_scales.shape[0])


@op(outputs=_terms_output)
def zero_point_terms(
    x: Tensor,
    x_scales: Tensor,
    x_zeros: Tensor | None,
    weight_scales: Tensor,
    weight_zeros: Tensor,
    weight_sums: Tensor,
    residual: Tensor | None = None,
) -> Tensor:
    """Returns the float32 zero-point correction to pass to `int8_linear` as its residual.

    The linear then computes the product of x - x_zeros and weight - weight_zeros. `weight_sums` is
    the sum of each output's int8 weights. All the vectors are float32.
    """
    zeros = torch.zeros_like(x_scales) if x_zeros is None else x_zeros
    sums = x.sum(dim=-1) - zeros * x.shape[1]
    excess = zeros.outer(weight_sums) + sums.outer(weight_zeros)
    terms = -excess * x_scales[:, None] * weight_scales
    return terms if residual is None else terms + residual.float()
