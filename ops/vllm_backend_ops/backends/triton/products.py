"""Checks a matrix product, chooses its tile and launches it, for linears and for experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_backend_ops.backends.triton import launching
from vllm_backend_ops.backends.triton.launching import (
    cdiv,
    next_power_of_2,
    require,
    require_dtype,
    row_stride,
)
from vllm_backend_ops.backends.triton.linear_kernels import linear_kernel
from vllm_backend_ops.formats.int4 import GROUP, LEVELS, TABLES

_MOST_INPUTS = (1 << 17) - 1
_PANEL, _PANEL_BYTES = 16, 272


class Matrix(NamedTuple):
    """A weight and its bias. It is int8 if it has scales, and 4-bit if it has tables too.

    The tensors of stacked experts each have one more dimension, in front.
    """

    values: Tensor
    scales: Tensor | None = None
    tables: Tensor | None = None
    first_input: int = 0
    bias: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.values.shape[-2] if self.scales is None else self.scales.shape[-1]

    def check(self, inputs: int, *stack: int) -> None:
        """Raises unless it takes that many inputs. `stack` is the number of experts, if any."""
        shape = self.outputs if self.values.ndim > 1 else 0, inputs
        if self.tables is not None:
            if not 0 <= self.first_input < GROUP:
                raise ValueError(f"first_input must be from 0 to 31, not {self.first_input}")
            shape = cdiv(shape[0], _PANEL), cdiv(self.first_input + inputs, GROUP) * _PANEL_BYTES
            if not (self.values.is_cpu or _holds_words(self.values, self.tables)):
                raise ValueError("weight and tables must be aligned to 4 bytes; call .clone()")
        require("weight", self.values, *stack, *shape)
        require("weight_scales", self.scales, *stack, self.outputs)
        require("tables", self.tables, *stack, TABLES * LEVELS)
        require("bias", self.bias, *stack, self.outputs)
        if self.scales is not None:
            require_dtype(torch.int8, weight=self.values, tables=self.tables)
            if inputs > _MOST_INPUTS:
                raise ValueError(f"an int8 product takes at most {_MOST_INPUTS} inputs")
        elif not self.values.is_floating_point():
            raise ValueError(f"weight must have a float dtype, not {self.values.dtype}")


def _holds_words(*tensors: Tensor) -> bool:
    return not any(n % 4 for each in tensors for n in (each.data_ptr(), *each.stride()[:-1]))


class Tile(NamedTuple):
    """The tokens, outputs and int8 inputs of one step of a program, and how the program runs."""

    rows: int
    cols: int
    depth: int
    warps: int
    stages: int


TILES = (
    Tile(128, 128, 128, 4, 3),
    Tile(64, 128, 128, 4, 4),
    Tile(64, 64, 256, 4, 4),
    Tile(32, 32, 512, 4, 4),
    Tile(16, 32, 512, 4, 4),
)
STREAM = Tile(1, 16, 2048, 8, 1)
"""For one token on 4-bit weights. Each thread has 64 bytes of codes on their way at a time."""


def choose_tile(tokens: int, outputs: int, processors: int) -> Tile:
    """Gives the largest tile that the tokens fill and that leaves few processors idle."""
    for tile in TILES:
        programs = cdiv(tokens, tile.rows) * cdiv(outputs, tile.cols)
        if 2 * tokens > tile.rows and programs >= 0.7 * processors:
            return tile
    return TILES[-1]


def _fitted(tile: Tile, matrix: Matrix) -> Tile:
    """Adapts a tile to weights that are not int8."""
    if matrix.tables is not None:  # Levels are looked up in registers, so more threads share them.
        return tile._replace(warps=8 if tile.rows > 64 else tile.warps, stages=3)
    if matrix.scales is not None:
        return tile
    if matrix.values.dtype == torch.bfloat16:
        return tile._replace(depth=tile.depth // 2)
    # Without the tensor cores, a step is unrolled to one instruction for each product.
    return tile._replace(cols=min(tile.cols, 64), depth=32 if tile.rows > 32 else 64, warps=8)


class Assignment(NamedTuple):
    """Which expert each row of a product goes through."""

    expert_ids: Tensor
    tile: Tile
    order: Tensor | None
    """The rows of each tile, which share an expert. If it is None, each row is a tile."""


def multiply(
    x: Tensor,
    x_scales: Tensor | None,
    matrix: Matrix,
    residual: Tensor | None,
    dtype: torch.dtype,
    assignment: Assignment | None = None,
) -> Tensor:
    """x · matrixᵀ, scaled, plus the bias and the residual.

    With an `assignment` there is a row for each id. Floats in `x` may then be one for each token.
    """
    require("x", x, None, None)
    chip, inputs = launching.chip(x.device), x.shape[1]
    matrix.check(inputs, *matrix.values.shape[: assignment is not None])
    outputs = matrix.outputs
    if assignment is None:
        expert_ids, tile, order = None, choose_tile(len(x), outputs, chip.processors), None
        rows, row_tiles = len(x), cdiv(len(x), tile.rows)
    else:
        expert_ids, tile, order = assignment
        rows = expert_ids.numel()
        row_tiles = rows if order is None else len(order) // tile.rows
    require("x_scales", x_scales, rows)
    require("residual", residual, rows, outputs)
    if matrix.scales is not None:
        require_dtype(torch.int8, x=x)

    tile = _fitted(tile, matrix)
    if matrix.tables is not None and order is None and row_tiles == rows:
        if _holds_words(x) and not (matrix.first_input or inputs % GROUP):
            tile = STREAM._replace(depth=min(STREAM.depth, next_power_of_2(inputs)))
    elif matrix.values.dtype == torch.bfloat16 and tile.rows >= 64:
        x = x.bfloat16()  # Once, and not in each of the many programs that read a row.
    stage_bytes = tile.rows * x.element_size() + tile.cols * matrix.values.element_size()
    stages = max(1, min(tile.stages, chip.shared_bytes // (stage_bytes * tile.depth)))
    out = x.new_empty(rows, outputs, dtype=dtype)
    stacked = matrix if assignment else [None] * len(matrix)
    steps = [each.stride(0) if isinstance(each, Tensor) else 0 for each in stacked]
    launching.launch(
        linear_kernel, (row_tiles * cdiv(outputs, tile.cols),),
        x=x, x_stride=x.stride(0), x_scales=x_scales,
        weight=matrix.values, weight_stride=matrix.values.stride(-2),
        weight_scales=matrix.scales, tables=matrix.tables, bias=matrix.bias,
        residual=residual, residual_stride=row_stride(residual),
        out=out, tokens=rows, outputs=outputs, expert_ids=expert_ids, order=order,
        weight_step=steps[0], scales_step=steps[1], tables_step=steps[2], bias_step=steps[4],
        REPEATS=rows // max(len(x), 1), INPUTS=inputs, FIRST=matrix.first_input,
        ROWS=tile.rows, COLS=tile.cols, DEPTH=tile.depth, PTX=chip.runs_ptx,
        num_warps=tile.warps, num_stages=stages,
        # Left to itself, the compiler might fuse a scale with the bias in one tile and not another.
        enable_fp_fusion=matrix.scales is None,
    )  # fmt: skip
    return out
