"""One kernel multiplies by float, int8 and 4-bit weights, of one linear or of stacked experts."""

import triton
import triton.language as tl

from vllm_backend_ops.backends.triton.int4_kernels import load_levels, stream_levels
from vllm_backend_ops.backends.triton.primitives import float_dot, load_floats


@triton.jit
def _tiled_sums(
    x_rows, weight, weight_stride, tables, cols,
    INPUTS: tl.constexpr, FIRST: tl.constexpr, DEPTH: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    INTEGERS: tl.constexpr = weight.dtype.element_ty == tl.int8
    WHOLE: tl.constexpr = FIRST == 0 and INPUTS % DEPTH == 0
    depth = tl.arange(0, DEPTH)
    left = x_rows[:, None] + (depth - FIRST)[None, :]
    right = weight + cols.to(tl.int64)[None, :] * weight_stride + depth[:, None]
    sums = tl.zeros((x_rows.shape[0], cols.shape[0]), tl.int32 if INTEGERS else tl.float32)
    for start in range(0, FIRST + INPUTS, DEPTH):
        inside = depth < FIRST + INPUTS - start
        if FIRST:
            inside &= depth >= FIRST - start
        inputs = tl.load(left + start) if WHOLE else tl.load(left + start, inside[None, :], 0)
        if tables is not None:
            weights = load_levels(
                weight, weight_stride, tables, cols, start, FIRST + INPUTS, DEPTH, PTX
            )
        elif WHOLE:
            weights = tl.load(right + start)
        else:
            weights = tl.load(right + start, inside[:, None], 0)
        if INTEGERS:
            sums = tl.dot(inputs, weights, sums, out_dtype=tl.int32)
        else:
            sums = float_dot(inputs, weights, sums)
    return sums


# The number of tokens changes at every step, and must not make the kernel compile again.
@triton.jit(do_not_specialize=["tokens"])
def linear_kernel(
    x, x_stride, x_scales, weight, weight_stride, weight_scales, tables, bias,
    residual, residual_stride, out, tokens, outputs,
    expert_ids, order, weight_step, scales_step, tables_step, bias_step, REPEATS: tl.constexpr,
    INPUTS: tl.constexpr, FIRST: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """With `expert_ids`, a tile's rows share an expert, whose tensors lie that many steps on.

    `order` then lists each tile's rows, padded with -1. Without it, each row is a tile.
    """
    # Programs that run together share a band of 8 tiles of rows, which stays in the L2 cache.
    program, col_tiles = tl.program_id(0), (outputs + COLS - 1) // COLS
    first_tile, in_band = program // (8 * col_tiles) * 8, program % (8 * col_tiles)
    band_tiles = tl.minimum(tl.num_programs(0) // col_tiles - first_tile, 8)
    tile, lanes = first_tile + in_band % band_tiles, tl.arange(0, ROWS)
    cols = in_band // band_tiles * COLS + tl.arange(0, COLS)

    if order is not None:
        first_row = tl.load(order + tile * ROWS)
        if first_row < 0:
            return
        rows = tl.load(order + tile * ROWS + lanes)
    elif expert_ids is not None:
        first_row, rows = tile, tl.where(lanes == 0, tile, -1)
    else:
        first_row, rows = tile * ROWS, tile * ROWS + lanes
    is_row, is_col = (rows >= 0) & (rows < tokens), cols < outputs
    if expert_ids is not None:
        expert = tl.load(expert_ids + first_row).to(tl.int64)
        weight += expert * weight_step
        if weight_scales is not None:
            weight_scales += expert * scales_step
        if tables is not None:
            tables += expert * tables_step
        if bias is not None:
            bias += expert * bias_step

    # Past the edges a tile reads real rows again, so that the loop masks only its last step.
    if ROWS == 1:
        x += first_row.to(tl.int64) * x_stride
        sums = stream_levels(x, weight, weight_stride, tables, cols % outputs, INPUTS, DEPTH, PTX)
    else:
        x_rows = x + (tl.where(is_row, rows, first_row) // REPEATS).to(tl.int64) * x_stride
        sums = _tiled_sums(
            x_rows, weight, weight_stride, tables, cols % outputs, INPUTS, FIRST, DEPTH, PTX
        )

    y = sums.to(tl.float32)
    if x_scales is not None:
        y *= load_floats(x_scales, rows, is_row)[:, None]
        y *= load_floats(weight_scales, cols, is_col)[None, :]
    # After a loop of one step, the compiler would move a plain addend to the start of the sums.
    if bias is not None:
        y = tl.fma(y, 1.0, load_floats(bias, cols, is_col)[None, :])
    inside, token = is_row[:, None] & is_col[None, :], rows.to(tl.int64)[:, None]
    if residual is not None:
        y = tl.fma(y, 1.0, load_floats(residual, token * residual_stride + cols[None, :], inside))
    tl.store(out + token * outputs + cols[None, :], y, inside)


@triton.jit
def grouped_linear_kernel(
    x, x_stride, weight, block_stride, input_stride, bias, bias_stride, out, tokens, outputs,
    INPUTS: tl.constexpr, TILE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    cols, block = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :], tl.program_id(2)
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, INPUTS, TILE):
        depth = start + tl.arange(0, TILE)
        left, right = depth[None, :], depth[:, None]
        at = rows * x_stride + block * INPUTS + left
        inputs = load_floats(x, at, (rows < tokens) & (left < INPUTS))
        at = block * block_stride + right * input_stride + cols
        weights = load_floats(weight, at, (right < INPUTS) & (cols < outputs))
        sums = tl.dot(inputs, weights, sums, input_precision=PRECISION)
    if bias is not None:
        sums += load_floats(bias, block * bias_stride + cols, cols < outputs)
    at = (rows * tl.num_programs(2) + block) * outputs + cols
    tl.store(out + at, sums, (rows < tokens) & (cols < outputs))
