"""All-reduce and all-gather between the ranks of one host, through shared memory.

`terms` is float32 [ranks, 2, capacity], and `turns` is int32 [ranks, 16], a cache line for each
rank. Both start as zeros. For as many rows of x as fit, a rank writes them to its term number
(turn + 1) % 2, adds 1 to its turn in column 0, waits until no rank's turn is behind its own, and
reads every rank's term of that number. All ranks must make the same calls, with the same shapes.
A wait of over `timeout_seconds` raises RuntimeError, and leaves the memory unusable.
"""

import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.op import like_first, op

TURN_WIDTH = 16
_NAP_SECONDS = 0.0002


@op(outputs=like_first, mutates=("terms", "turns"))
def sum_ranks(x: Tensor, terms: Tensor, turns: Tensor, rank: int, timeout_seconds: float) -> Tensor:
    """All-reduce: the sum of every rank's x, added in float32 from rank 0 up."""
    each = _exchanges(x, terms, turns, rank, timeout_seconds)
    sums = (functools.reduce(torch.add, rows).to(x.dtype, copy=True) for rows in each)
    return torch.cat([x[:0], *sums])


def _side_by_side(x: Tensor, terms: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], terms.shape[0] * x.shape[-1])


@op(outputs=_side_by_side, mutates=("terms", "turns"))
def gather_ranks(
    x: Tensor, terms: Tensor, turns: Tensor, rank: int, timeout_seconds: float
) -> Tensor:
    """All-gather: every rank's x side by side, as [rows, ranks * width]."""
    each = _exchanges(x, terms, turns, rank, timeout_seconds)
    joined = (torch.cat([*rows], dim=1).to(x.dtype) for rows in each)
    return torch.cat([_side_by_side(x[:0], terms), *joined])


def _exchanges(
    x: Tensor, terms: Tensor, turns: Tensor, rank: int, timeout_seconds: float
) -> Iterator[Tensor]:
    """Exchanges x in chunks of rows. Yields each as [ranks, rows, width], valid until the next."""
    for rows in x.split(terms.shape[2] // x.shape[1]) if len(x) else ():
        turn, naps = turns[rank, 0] + 1, timeout_seconds / _NAP_SECONDS
        posted = terms[:, int(turn) % 2, : rows.numel()].unflatten(1, rows.shape)
        posted[rank], turns[rank, 0] = rows, turn
        while late := (turns[:, 0] - turn < 0).nonzero().flatten().tolist():
            if (naps := naps - 1) < 0:
                raise RuntimeError(
                    f"Rank {late[0]} has not come to a sum in time. Start the server again."
                )
            time.sleep(_NAP_SECONDS)
        yield posted
