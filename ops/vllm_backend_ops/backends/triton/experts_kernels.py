# mypy: allow-untyped-defs, allow-incomplete-defs
"""What surrounds the experts' products. A row is one choice of one token."""

import triton
import triton.language as tl

from vllm_backend_ops.backends.triton.primitives import load_floats


@triton.jit(do_not_specialize=["rows"])
def order_kernel(
    expert_ids, rows, order, ROWS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, BLOCK: tl.constexpr
):
    """A program lists one expert's rows, from the first tile that earlier experts leave free."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    counts = tl.full((PADDED_EXPERTS,), 0, tl.int32)
    for start in range(0, rows, BLOCK):
        # The rows past the end count as this expert's, whose own count is not used.
        ids = tl.load(expert_ids + start + lanes, start + lanes < rows, expert)
        counts += tl.histogram(ids, PADDED_EXPERTS)
    is_earlier = tl.arange(0, PADDED_EXPERTS) < expert
    place = tl.sum(tl.where(is_earlier, (counts + ROWS - 1) // ROWS, 0)) * ROWS
    for start in range(0, rows, BLOCK):
        is_own = tl.load(expert_ids + start + lanes, start + lanes < rows, -1) == expert
        tl.store(order + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, start + lanes, is_own)
        place += tl.sum(is_own.to(tl.int32))


@triton.jit
def mix_kernel(
    results, weights, residual, residual_stride, out, width,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.full((BLOCK,), 0, tl.float32)
    for choice in tl.static_range(TOP_K):
        row = token * TOP_K + choice
        y += tl.load(weights + row) * tl.load(results + row * width + cols, cols < width, 0)
    if residual is not None:
        y += load_floats(residual, token * residual_stride + cols, cols < width)
    tl.store(out + token * width + cols, y, cols < width)
