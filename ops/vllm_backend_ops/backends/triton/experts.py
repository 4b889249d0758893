"""Stacked experts in float, int8 and 4 bits. The device alone knows which ones were chosen."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from vllm_backend_ops.backends.triton import launching, products
from vllm_backend_ops.backends.triton.experts_kernels import mix_kernel, order_kernel
from vllm_backend_ops.backends.triton.launching import (
    cdiv,
    next_power_of_2,
    require,
    require_dtype,
    row_stride,
)
from vllm_backend_ops.backends.triton.products import Assignment, Matrix, multiply
from vllm_backend_ops.backends.triton.rows import Quantizing, activate_rows
from vllm_backend_ops.op import OPS

_BLOCK = 1024
_settings = WeakTensorKeyDictionary()


class _Linear(NamedTuple):
    matrix: Matrix
    quantizing: Quantizing | None


def _setting(stacked: Tensor) -> int | None:
    """The integer that all experts have in this field, if they agree. It is read only once."""
    if stacked not in _settings:
        values = set(stacked.tolist())
        _settings[stacked] = values.pop() if len(values) == 1 else None
    return _settings[stacked]


def _understood(kind: str, fields: Sequence[Any], bias: Tensor | None) -> _Linear | None:
    """Names the fields of a format, or returns None if the kernels lack it."""
    if kind == "float":
        return _Linear(Matrix(fields[0], bias=bias), None)
    first_input: int | None
    if kind == "int8" and fields[4] is None:  # It has no zero points.
        tables, first_input = None, 0
    elif kind == "int4":
        tables, first_input = fields[4], _setting(fields[5])
    else:
        return None
    values, scales, smooth, rotation = *fields[:3], _setting(fields[3])
    if rotation is None or first_input is None:
        return None
    require("smooth", smooth, len(values), None)
    return _Linear(Matrix(values, scales, tables, first_input, bias), (smooth, rotation))


def _assign(expert_ids: Tensor, experts: int, outputs: int) -> Assignment:
    """Sorts the rows into tiles of one expert each. The grid has room for the worst case."""
    rows, processors = expert_ids.numel(), launching.chip(expert_ids.device).processors
    chosen = min(rows, experts)
    tile = products.choose_tile(cdiv(rows, chosen), outputs * chosen, processors)
    if len(expert_ids) == 1:  # One token's experts all differ.
        return Assignment(expert_ids, tile, None)
    order = expert_ids.new_full([min(rows, rows // tile.rows + chosen) * tile.rows], -1)
    launching.launch(
        order_kernel, (experts,), expert_ids=expert_ids, rows=rows, order=order,
        ROWS=tile.rows, PADDED_EXPERTS=max(next_power_of_2(experts), 32), BLOCK=_BLOCK,
    )  # fmt: skip
    return Assignment(expert_ids, tile, order)


def _project(x: Tensor, activation: str | None, linear: _Linear, assignment: Assignment) -> Tensor:
    x_scales, gated = None, activation is not None
    if linear.quantizing:
        x, x_scales = activate_rows(x, activation, gated, linear.quantizing, assignment.expert_ids)
    elif gated:
        x = activate_rows(x, activation, gated)
    return multiply(x, x_scales, linear.matrix, None, torch.float32, assignment)


def stacked_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_format: str,
    gate_up: Sequence[Tensor | None],
    down_format: str,
    down: Sequence[Tensor | None],
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    first = _understood(gate_up_format, gate_up, gate_up_bias)
    second = _understood(down_format, down, down_bias)
    if first is None or second is None:
        linears = gate_up_format, gate_up, down_format, down, activation, gate_up_bias, down_bias
        return OPS["stacked_experts"].reference(x, expert_ids, expert_weights, *linears, residual)
    experts = len(first.matrix.values)
    require("x", x, None, second.matrix.outputs)
    require("down", second.matrix.values, experts, None, None)
    require("expert_ids", expert_ids, len(x), None)
    require("expert_weights", expert_weights, *expert_ids.shape)
    require("residual", residual, *x.shape)
    require_dtype(torch.int32, expert_ids=expert_ids)
    out = x.new_empty(x.shape)
    if not len(x):
        return out
    assignment = _assign(expert_ids.contiguous(), experts, first.matrix.outputs)
    results = _project(_project(x, None, first, assignment), activation, second, assignment)
    launching.launch(
        mix_kernel, (len(x), cdiv(x.shape[1], _BLOCK)),
        results=results, weights=expert_weights.contiguous(),
        residual=residual, residual_stride=row_stride(residual),
        out=out, width=x.shape[1], TOP_K=expert_ids.shape[1], BLOCK=_BLOCK,
    )  # fmt: skip
    return out
