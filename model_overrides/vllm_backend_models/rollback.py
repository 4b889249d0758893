"""Lets a recurrent layer take back the drafts that turn out wrong, with no state kept for each.

A step with drafts scans a scratch copy of each state, and keeps the scan's inputs. Once the drafts
are verified, the accepted tokens are scanned again, into the real state. Scans take their tokens
one by one, so that gives the very bits that plain steps would have.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_backend_ops import ops

Sequences = tuple[Tensor, Tensor, Tensor]
"""Each request's state slot, the start of its tokens in the step, and its length after the step."""
Scan = Callable[..., Tensor]
"""Takes a state, its `Sequences`, and the inputs that have a row for each token."""


class _Update(NamedTuple):
    scan: Scan
    state: Tensor
    sequences: Sequences
    inputs: Sequence[Tensor]


@dataclass(frozen=True)
class DeferredUpdates:
    """The updates of recurrent states that one step has put off."""

    counting: Tensor
    """The int32 numbers from 0 up, which serve as the slots of a scratch state."""
    _updates: list[_Update] = field(default_factory=list)

    def run(self, scan: Scan, state: Tensor, sequences: Sequences, *inputs: Tensor) -> Tensor:
        """Returns the scan's outputs, and leaves `state` as it is."""
        self._updates.append(_Update(scan, state, sequences, inputs))
        slots, starts, lengths = sequences
        scratch = ops.embedding(slots, state.flatten(1)).view(len(slots), *state.shape[1:])
        return scan(scratch, (self.counting[: len(slots)], starts, lengths), *inputs)

    def commit(self, rejected: Tensor) -> None:
        """Advances the states by all of each request's tokens but its last `rejected` ones."""
        if not self._updates:
            return
        _, starts, lengths = self._updates[0].sequences
        counts = starts.diff() - rejected
        kept_starts = torch.cat([starts[:1], counts.cumsum(0)]).int()
        shifts = (starts[:-1] - kept_starts[:-1]).repeat_interleave(counts)
        # A lone request's tokens need no gathering.
        rows = torch.arange(len(shifts)) + shifts if shifts.any() else slice(len(shifts))
        kept_lengths = (lengths - rejected).int()
        for scan, state, (slots, _, _), inputs in self._updates:
            scan(state, (slots, kept_starts, kept_lengths), *(each[rows] for each in inputs))
