"""Bounds the device memory that graphs hold.

Each size of step has a graph, which keeps at least its logits. Unbounded, 256 sizes of a vocabulary
of 150,000 tokens would take 20 GB.
"""

from collections.abc import Callable
from dataclasses import dataclass

from vllm_backend_ops.hooks import Graph, Recorder
from vllm_backend_ops.registry import Backend

_SHARE = 0.5
"""The graphs' share of what the KV cache leaves free."""


def within_memory(backend: Backend, index: int) -> Callable[[], Recorder | None]:
    """Returns a maker of the backend's recorders, which all stop once their share is taken."""
    budget = _Budget(lambda: memory.free if (memory := backend.memory(index)) else 0)
    return lambda: (recorder := backend.new_recorder()) and _BoundedRecorder(recorder, budget)


@dataclass
class _Budget:
    free: Callable[[], int]
    left: float | None = None
    """It is set at the first recording, by when the served model has its KV cache."""


@dataclass(frozen=True)
class _BoundedRecorder:
    recorder: Recorder
    budget: _Budget

    def record(self, function: Callable[[], object]) -> Graph:
        budget, before = self.budget, self.budget.free()
        if budget.left is None:
            budget.left = _SHARE * before
        if budget.left < 0:
            function()
            return _Unrecorded()
        graph = self.recorder.record(function)
        if not graph.obstacle:
            budget.left -= before - budget.free()
        return graph


class _Unrecorded:
    obstacle = "more device memory for their graphs"

    def replay(self) -> None:
        raise RuntimeError("This step was not recorded.")
