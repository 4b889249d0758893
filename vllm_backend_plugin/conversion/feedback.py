"""Error feedback: how a weight's later inputs' rounding errors are best offset in earlier ones.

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
"""The inputs whose feedback from all later blocks is one product."""

_WIDEST_SPAN = 8 * BLOCK
"""Wider inputs are cut into spans that offset only their own errors. The work for a span grows with
the cube of its width."""
_MOMENTS_BLOCK = 2 * BLOCK
_TOKENS_AT_A_TIME = 8192
_DAMPING = 2.0
"""In units of the mean second moment. With less, feedback fits the calibration text alone."""
_HUGE_ENERGY = 10
"""A token with this many times the median's is one of the few that a model makes huge."""


class BlockFeedback(NamedTuple):
    """Errors E are offset by adding E · F. These are the parts of F that reach one block."""

    within: Tensor
    """[block, block], of which a group uses only the rows of later groups."""
    from_later: tuple[Tensor, Tensor] | None
    """The packed weight and the scales of an int8 linear on the later blocks' errors."""
    later_inputs: int
    """How many inputs that linear has: those that are left of the block's span."""


class _Tokens(NamedTuple):
    """A linear's inputs, smoothed, rotated and padded to whole groups."""

    values: Tensor
    steps: Tensor
    """Those of the int8 `values`. A huge token's is 0."""
    huge: Tensor
    """The huge tokens, in float."""
    damping: Tensor


def feedback_of(
    inputs: Sequence[Tensor], smooth: Tensor, rotation: int
) -> list[BlockFeedback] | None:
    """Returns that of each block of inputs. Too few tokens tell nothing of those, and give None."""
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
    """Turns a block of columns into the Cholesky factor's, as the earlier ones already are."""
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
    is_huge = energies > _HUGE_ENERGY * energies.median()
    huge = functional.pad(rotate(x[is_huge].float() * smooth, rotation), padding)
    # The damping follows the usual tokens, or a few huge ones would drown all the others in it.
    damping = torch.maximum(_DAMPING * energies[~is_huge].sum(), 0.01 * energies.sum())
    return _Tokens(values, steps.masked_fill(is_huge, 0), huge, damping / values.shape[1])


def _damped_moments(tokens: _Tokens, span: slice) -> Tensor:
    """Fills only the lower half."""
    moments = tokens.huge[:, span].T @ tokens.huge[:, span]
    for first in range(0, len(tokens.steps), _TOKENS_AT_A_TIME):
        rows = slice(first, first + _TOKENS_AT_A_TIME)
        _add_moments(moments, tokens.values[rows, span], tokens.steps[rows])
    moments.diagonal().add_(tokens.damping + torch.finfo(torch.float32).tiny)
    return moments


def _add_moments(moments: Tensor, values: Tensor, token_steps: Tensor) -> None:
    """The tokens are the depth of this product, so each input is rounded again with one step."""
    blocks = [
        ops.quantize(each.contiguous().T.contiguous().bfloat16(), token_steps)
        for each in values.split(_MOMENTS_BLOCK, dim=1)
    ]
    for index, (own, steps) in enumerate(blocks):
        packed = ops.pack_int8_weight(own)
        lower = moments.split(_MOMENTS_BLOCK, dim=1)[index].split(_MOMENTS_BLOCK)
        for block, place in zip(blocks[index:], lower[index:], strict=True):
            place += ops.int8_linear(*block, packed, steps)
