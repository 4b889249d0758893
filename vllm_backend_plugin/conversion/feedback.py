"""Error feedback, which offsets the rounding errors of a weight's later columns in earlier ones.

It comes from the Cholesky factor of the inputs' second moments, as in GPTQ and LDLQ. The large
products go through int8, whose noise the damping hides.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_ops import ops
from vllm_backend_ops.contracts.quantize import rotate
from vllm_backend_ops.formats.int4 import GROUP

BLOCK = 8 * GROUP
"""How many inputs get their feedback from all later blocks in one matrix product."""

_WIDEST_SPAN = 8 * BLOCK
"""Wider inputs are cut into spans that offset only their own errors. The work for a span grows with
the cube of its width."""
_MOMENTS_BLOCK = 2 * BLOCK
_TOKENS_AT_A_TIME = 8192
_DAMPING = 2.0
"""The damping, in mean second moments. With less, feedback overfits the calibration text."""
_OUTLIER_ENERGY = 10
"""A token with this many times the median energy is an outlier, and is kept in float."""


class BlockFeedback(NamedTuple):
    """One block's part of the feedback matrix F. Errors E are offset by adding E · F."""

    within: Tensor
    """Feedback inside the block, [block, block]. A group uses only the rows of later groups."""
    from_later: tuple[Tensor, Tensor] | None
    """The packed weight and the scales of an int8 linear on the later blocks' errors."""
    later_inputs: int
    """How many inputs that linear has: those that are left of the block's span."""


class _Tokens(NamedTuple):
    """A linear's inputs, smoothed, rotated and padded to whole groups."""

    values: Tensor
    steps: Tensor
    """Each token's quantization step in `values`. An outlier's is 0."""
    outliers: Tensor
    """The outlier tokens, in float."""
    damping: Tensor


def feedback_of(
    inputs: Sequence[Tensor], smooth: Tensor, rotation: int
) -> list[BlockFeedback] | None:
    """Returns each block's feedback, or None if there are too few tokens to estimate it."""
    width = len(smooth)
    span = BLOCK * math.ceil(width / BLOCK / math.ceil(width / _WIDEST_SPAN))
    if 2 * sum(map(len, inputs)) < min(width, span):
        return None
    tokens, blocks = _tokens(inputs, smooth, rotation), []
    for first in range(0, width, span):
        factor = _damped_moments(tokens, slice(first, first + span))
        blocks += [_factor_block(factor, start) for start in range(0, len(factor), BLOCK)]
    return blocks


def _factor_block(matrix: Tensor, start: int) -> BlockFeedback:
    """Computes one block of the Cholesky factor's columns in place, and returns its feedback."""
    columns, done = matrix[start:, start : start + BLOCK], matrix[start:, :start]
    size = columns.shape[1]
    if start:
        columns -= ops.linear(done, done[:size])
    diagonal = torch.linalg.cholesky(columns[:size])
    columns[size:] = ops.linear(columns[size:], _inverse(diagonal))
    # A group is rounded all at once, so its own part of the factor is divided out.
    groups = (diagonal[at : at + GROUP, at : at + GROUP] for at in range(0, size, GROUP))
    divider = _inverse(torch.block_diag(*groups)).T.contiguous()
    if len(columns) == size:
        return BlockFeedback(diagonal @ divider.T, None, 0)
    values, scales = ops.quantize(ops.linear(divider, columns[size:]))
    from_later = ops.pack_int8_weight(values), scales
    return BlockFeedback(diagonal @ divider.T, from_later, len(columns) - size)


def _inverse(lower: Tensor) -> Tensor:
    identity = torch.eye(len(lower), dtype=lower.dtype)
    return torch.linalg.solve_triangular(lower, identity, upper=False).contiguous()


def _tokens(inputs: Sequence[Tensor], smooth: Tensor, rotation: int) -> _Tokens:
    padding = 0, -len(smooth) % GROUP
    x = torch.cat([*inputs])
    values, steps = ops.quantize(x, smooth, rotation)
    values = functional.pad(values, padding) if padding[1] else values
    norms = [torch.linalg.vector_norm(rows.float(), dim=1) for rows in values.split(BLOCK)]
    energies = (torch.cat(norms) * steps).square()
    is_outlier = energies > _OUTLIER_ENERGY * energies.median()
    outliers = functional.pad(rotate(x[is_outlier].float() * smooth, rotation), padding)
    # The damping follows the usual tokens, or a few outliers would drown all the others in it.
    damping = torch.maximum(_DAMPING * energies[~is_outlier].sum(), 0.01 * energies.sum())
    return _Tokens(values, steps.masked_fill(is_outlier, 0), outliers, damping / values.shape[1])


def _damped_moments(tokens: _Tokens, span: slice) -> Tensor:
    """Returns the damped second moments of a span of inputs. Only the lower half is filled."""
    moments = tokens.outliers[:, span].T @ tokens.outliers[:, span]
    for first in range(0, len(tokens.steps), _TOKENS_AT_A_TIME):
        rows = slice(first, first + _TOKENS_AT_A_TIME)
        _add_moments(moments, tokens.values[rows, span], tokens.steps[rows])
    moments.diagonal().add_(tokens.damping + torch.finfo(torch.float32).tiny)
    return moments


def _add_moments(moments: Tensor, values: Tensor, token_steps: Tensor) -> None:
    """Adds XᵀX to `moments` in int8. It sums over tokens, so X is requantized per channel."""
    blocks = [
        ops.quantize(each.contiguous().T.contiguous().bfloat16(), token_steps)
        for each in values.split(_MOMENTS_BLOCK, dim=1)
    ]
    for index, (own, steps) in enumerate(blocks):
        packed = ops.pack_int8_weight(own)
        lower = moments.split(_MOMENTS_BLOCK, dim=1)[index].split(_MOMENTS_BLOCK)
        for block, place in zip(blocks[index:], lower[index:], strict=True):
            place += ops.int8_linear(*block, packed, steps)
