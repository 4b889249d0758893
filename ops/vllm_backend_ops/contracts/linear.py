"""Linears on float and int8 weights, and the int8 embedding."""

from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.contracts.quantize import rotate
from vllm_backend_ops.op import op


def with_addends(products: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    for addend in (bias, residual):
        if addend is not None:
            products = products + addend.float()
    return products


def _output(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@op(outputs=_output)
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """x · weightᵀ + bias + residual. `weight` is [outputs, inputs], in any float dtype.

    Sums are in float32. If `weight` is bfloat16, a kernel may round `x` to the nearest bfloat16,
    and count subnormal numbers as zero, as chips' bfloat16 instructions do.
    """
    return with_addends(x.float() @ weight.float().T, bias, residual).to(x.dtype)


@op(outputs=_output)
def weight_only_linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    weight_zeros: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`linear`, on (weight - weight_zeros) * weight_scales. `weight` is int8, and not packed.

    The float32 scales and the int8 zeros are [outputs, groups], for equal groups of inputs.
    """
    groups = weight.float().unflatten(1, (weight_scales.shape[1], -1))
    if weight_zeros is not None:
        groups = groups - weight_zeros[..., None]
    return linear.reference(x, (groups * weight_scales[..., None]).flatten(1), bias, residual)


def _packed_output(weight: Tensor) -> Tensor:
    raise NotImplementedError("The packed shape is the backend's own: pack before tracing.")


@op(outputs=_packed_output)
def pack_int8_weight(weight: Tensor) -> Tensor:
    """Lays an int8 [outputs, inputs] weight out as this backend's `int8_linear` reads it."""
    return weight.clone()


def _int8_output(x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, *rest: Any) -> Tensor:
    out_dtype = rest[2] if len(rest) > 2 else torch.float32  # Tracing leaves defaults out.
    return x.new_empty(x.shape[0], scales.shape[0], dtype=out_dtype)


@op(outputs=_int8_output)
def int8_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """(x · weightᵀ) * x_scales * weight_scales + bias + residual.

    `weight` comes from `pack_int8_weight`. The scales are float32, one for each token and one for
    each output. The integer sums are exact for all int8 values, with up to 131,071 inputs.
    """
    sums = (x.double() @ weight.double().T).float()
    return with_addends(sums * x_scales[:, None] * weight_scales, bias, residual).to(out_dtype)


def _embedding_output(
    ids: Tensor, weight: Tensor, scales: Tensor, smooth: Tensor, *rest: Any
) -> Tensor:
    out_dtype = rest[1] if len(rest) > 1 else torch.float32
    return ids.new_empty(ids.shape[0], smooth.shape[0], dtype=out_dtype)


@op(outputs=_embedding_output)
def int8_embedding(
    token_ids: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    smooth: Tensor,
    rotation: int = 1,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Looks up and dequantizes the rows of int32 `token_ids`, undoing smoothing and rotation.

    `weight` comes from `pack_int8_weight`, and `weight_scales` and `smooth` are float32.
    """
    rows = weight.index_select(0, token_ids) * weight_scales.index_select(0, token_ids)[:, None]
    return (rotate(rows, rotation) * smooth).to(out_dtype)
