# mypy: allow-untyped-defs, allow-incomplete-defs
"""A program takes some columns of one token, or some of its heads."""

import triton
import triton.language as tl

from vllm_backend_ops.backends.triton.primitives import load_floats, narrow
from vllm_backend_ops.backends.triton.row_kernels import activate


@triton.jit
def scaled_add_kernel(
    x, x_stride, scale, other, other_stride, other_scale, out, width, BLOCK: tl.constexpr
):
    token, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = load_floats(x, token * x_stride + cols, cols < width) * scale
    if other is not None:
        y += load_floats(other, token * other_stride + cols, cols < width) * other_scale
    tl.store(out + token * width + cols, y, cols < width)


@triton.jit
def heads_kernel(
    x, x_stride, x_head_stride, other, other_stride, other_head_stride, eps, out, out_head_stride,
    heads, size, STEP: tl.constexpr, GATE: tl.constexpr, HEADS: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Norms each head if there is an `eps`, and multiplies it by GATE(other) if there is one.

    STEP is 0 if `other` has one value for a whole head.
    """
    token, cols = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    inside = (head < heads) & (cols < size)
    y = load_floats(x, token * x_stride + head * x_head_stride + cols, inside)
    if eps is not None:
        y *= tl.rsqrt(tl.sum(y * y, axis=1, keep_dims=True) / size + eps)
    if other is not None:
        at = token * other_stride + head * other_head_stride + cols * STEP
        factors = load_floats(other, at, inside)
        if GATE == "sigmoid":
            factors = tl.sigmoid(factors)
        elif GATE != "none":
            factors = activate(factors, GATE)
        y *= factors
    at = (token * heads + head) * out_head_stride + cols
    tl.store(out + at, narrow(y, out.dtype.element_ty), inside)
