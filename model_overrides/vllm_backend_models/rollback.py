"""Lets a recurrent layer take back the drafts that turn out wrong, with no state kept for each.

A step with drafts scans a scratch copy of each state, and keeps the scan's inputs. Once the drafts
are verified, the accepted tokens are scanned again, into the real state. Scans take their tokens
one by one, so that gives the very bits that plain steps would have.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_backend_ops import ops
from vllm_backend_ops.hooks import Graph, Recorder

Sequences = tuple[Tensor, Tensor, Tensor]
"""Each request's state slot, the start of its tokens in the step, and its length after the step."""
Scan = Callable[..., Tensor]
"""Takes a state, its `Sequences`, and the inputs that have a row for each token."""


class _Update(NamedTuple):
    scan: Scan
    state: Tensor
    sequences: Sequences
    inputs: Sequence[Tensor]


@dataclass
class _Commit:
    starts: Tensor
    lengths: Tensor
    graph: Graph | None = None


@dataclass(frozen=True)
class DeferredUpdates:
    """The updates of recurrent states that one step has put off."""

    counting: Tensor
    """The int32 numbers from 0 up, which serve as the slots of a scratch state."""
    _updates: list[_Update] = field(default_factory=list)
    _commits: dict[int, _Commit] = field(default_factory=dict)
    """By the number of tokens that are kept."""

    def run(self, scan: Scan, state: Tensor, sequences: Sequences, *inputs: Tensor) -> Tensor:
        """Returns the scan's outputs, and leaves `state` as it is."""
        self._updates.append(_Update(scan, state, sequences, inputs))
        slots, starts, lengths = sequences
        scratch = ops.embedding(slots, state.flatten(1)).view(len(slots), *state.shape[1:])
        return scan(scratch, (self.counting[: len(slots)], starts, lengths), *inputs)

    def commit(self, rejected: Tensor, recorder: Recorder | None = None) -> None:
        """Advances the states by all of each request's tokens but its last `rejected` ones.

        The `recorder` must share no memory with the one that has recorded the step.
        """
        if not self._updates:
            return
        _, starts, lengths = self._updates[0].sequences
        rejected = rejected.to(starts.device)
        if len(rejected) == 1 and recorder:
            self._commit_alone(int(starts[1] - rejected), lengths - rejected, recorder)
            return
        counts = starts.diff() - rejected
        kept_starts = torch.cat([starts[:1], counts.cumsum(0)]).int()
        shifts = (starts[:-1] - kept_starts[:-1]).repeat_interleave(counts)
        rows = torch.arange(len(shifts), device=shifts.device) + shifts
        self._scan_again(rows, kept_starts, (lengths - rejected).int())

    def _commit_alone(self, kept: int, length: Tensor, recorder: Recorder) -> None:
        """Commits a lone request's tokens. They need no gathering, so a graph can hold that."""
        if is_first := kept not in self._commits:
            self._commits[kept] = _Commit(length.new_tensor([0, kept]).int(), length.int())
        own = self._commits[kept]
        own.lengths.copy_(length)
        scan = partial(self._scan_again, slice(kept), own.starts, own.lengths)
        if is_first:  # Only a step that is itself replayed comes here again.
            scan()
        elif own.graph is None:
            own.graph = recorder.record(scan)
        else:
            (scan if own.graph.obstacle else own.graph.replay)()

    def _scan_again(self, rows: Tensor | slice, starts: Tensor, lengths: Tensor) -> None:
        for scan, state, (slots, _, _), inputs in self._updates:
            scan(state, (slots, starts, lengths), *(each[rows] for each in inputs))
