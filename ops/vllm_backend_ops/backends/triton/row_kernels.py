"""One program holds one row in registers, from its load to its store or its quantization."""

import triton
import triton.language as tl

from vllm_backend_ops.backends.triton.primitives import load_floats, rotate, round_to_int8


@triton.jit
def activate(x, NAME: tl.constexpr):
    if NAME == "silu":
        share = tl.sigmoid(x)
    elif NAME == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif NAME == "gelu_tanh":
        share = tl.sigmoid(1.59576912 * x * (1 + 0.044715 * x * x))
    else:
        share = tl.sigmoid(1.702 * x)
    return x * share


@triton.jit
def _finish(row, index, out, scales, smooth, width, STAGES: tl.constexpr, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    if scales is not None:
        if smooth is not None:
            row *= load_floats(smooth, cols, cols < width)
        row, scale = round_to_int8(rotate(row, STAGES))
        tl.store(scales + index + tl.arange(0, 1), scale)
    tl.store(out + index * width + cols, row.to(out.dtype.element_ty), cols < width)


@triton.jit
def norm_kernel(
    x, x_stride, residual, residual_stride, weight, bias, eps, out, scales, smooth, width,
    CENTRED: tl.constexpr, STAGES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = cols < width
    row = load_floats(x, index * x_stride + cols, inside)
    if residual is not None:
        row += load_floats(residual, index * residual_stride + cols, inside)
        tl.store(residual + index * residual_stride + cols, row, inside)
    if CENTRED:
        row = tl.where(inside, row - tl.sum(row) / width, 0)
    row *= tl.rsqrt(tl.sum(row * row) / width + eps)
    if weight is not None:
        row *= load_floats(weight, cols, inside)
    if bias is not None:
        row += load_floats(bias, cols, inside)
    _finish(row, index, out, scales, smooth, width, STAGES, BLOCK)


@triton.jit
def activation_kernel(
    x, x_stride, out, scales, smooth, width, expert_ids, smooth_stride, REPEATS: tl.constexpr,
    NAME: tl.constexpr, GATED: tl.constexpr, STAGES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each row of `x` gives REPEATS rows. With `expert_ids`, each has its expert's `smooth`."""
    index, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x += index // REPEATS * x_stride
    if expert_ids is not None and smooth is not None:
        smooth += tl.load(expert_ids + index).to(tl.int64) * smooth_stride
    row = load_floats(x, cols, cols < width)
    if GATED:
        up = load_floats(x, width + cols, cols < width)
        if NAME == "clamped_swiglu":
            row = tl.where(row > 7, 7, row)
            up = tl.where(up > 7, 7, tl.where(up < -7, -7, up)) + 1
        row = activate(row, NAME) * up
    elif NAME != "none":
        row = activate(row, NAME)
    _finish(row, index, out, scales, smooth, width, STAGES, BLOCK)
