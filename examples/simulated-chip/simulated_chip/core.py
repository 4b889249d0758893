"""Runs functions on the chip, records them for graphs, and counts what crosses to the host."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated_chip import memory

traffic: Counter[str] = Counter()
"""The numbers of `uploads`, of `downloads`, and of `waits`, in which the host stands still."""


@dataclass
class Graph:
    calls: list[tuple[Callable[..., Any], Any, Any, Any]] = field(default_factory=list)
    obstacle: str | None = None

    def replay(self) -> None:
        traffic["replays"] += 1
        for function, args, kwargs, outputs in self.calls:
            again = run(function, *args, **kwargs)
            for old, new in zip(tree_leaves(outputs), tree_leaves(again), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    memory.hidden(old).copy_(memory.hidden(new))


class _State(threading.local):
    graph: Graph | None = None
    is_running = False


state = _State()


class Recorder:
    def record(self, function: Callable[[], object]) -> Graph:
        state.graph = graph = Graph()
        try:
            function()
        finally:
            state.graph = None
        return Graph(obstacle=graph.obstacle) if graph.obstacle else graph


def cross(cause: str, *kinds: str) -> None:
    """Counts an exchange with the host. No graph can hold one."""
    traffic.update(kinds)
    if state.graph:
        state.graph.obstacle = state.graph.obstacle or cause


def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function of the host's on the tensors that the chip's hide."""
    if state.is_running:  # One kernel is calling another.
        return function(*args, **kwargs)
    given: list[tuple[Tensor, Tensor]] = []

    def unwrap(tensor: Tensor) -> Tensor:
        if tensor.is_cpu and tensor.ndim:  # As on a GPU, a single number may be the host's.
            raise RuntimeError(f"{function} was given tensors on both the host and the chip.")
        if tensor.is_cpu:
            return tensor
        given.append((tensor, host := memory.hidden(tensor)))
        return host

    def wrap(host: Tensor) -> Tensor:
        for tensor, own in given:
            if own is host:  # It may be an `out` argument that has grown.
                return tensor if tensor.shape == host.shape else memory.point(tensor, host)
        for tensor, own in given:
            if host.numel() and own.untyped_storage() is host.untyped_storage():
                return memory.adopt(host, tensor.untyped_storage())
        return memory.adopt(host)

    own_args, own_kwargs = tree_map_only(Tensor, unwrap, (args, kwargs))
    state.is_running = True
    try:
        with torch._C.DisableTorchFunction():  # The host's default device is none of the chip's.
            returned = function(*own_args, **own_kwargs)
    finally:
        state.is_running = False
    outputs = tree_map_only(Tensor, wrap, returned)
    if state.graph:
        state.graph.calls.append((function, args, kwargs, outputs))
    return outputs
