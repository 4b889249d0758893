"""The hooks that a backend implements. A backend is a pluggy plugin, named by its entry point."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pluggy
from torch import Tensor

from vllm_backend_errors import RefusalError

PROJECT = "vllm_backend"
ENTRY_POINT_GROUP = "vllm_backend.backends"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)

Kernels = Mapping[str, Callable[..., Any]]


class BackendError(RefusalError, RuntimeError):
    """A backend is unknown, cannot run here, or breaks an op's contract."""


@dataclass(frozen=True)
class Device:
    """The device that a backend computes on."""

    description: str
    """One line for the start-up log."""
    type: str = "cpu"
    """The torch device type of the tensors that the kernels take."""
    batch_invariant: bool = False
    """Whether each token's results are the same bits in any batch, on the ops that it lacks too."""


class Memory(NamedTuple):
    """A device's own memory, in bytes."""

    free: int
    total: int


class Collectives(Protocol):
    """Joins the devices of a group of ranks, without passing through the host."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns every rank's contiguous `x`, stacked in the order of the ranks."""


class Graph(Protocol):
    """A recording of a function's kernel calls, tied to the memory that they used."""

    @property
    def obstacle(self) -> str | None:
        """Work outside the kernels that prevents a replay, or None if there was none."""

    def replay(self) -> None: ...


class Recorder(Protocol):
    """Records graphs, as CUDA graph capture does."""

    def record(self, function: Callable[[], object]) -> Graph:
        """Runs the function, and records its kernels."""


class BackendHooks:
    @hookspec(firstresult=True)
    def backend_unavailable_reason(self) -> str | None:
        """Why the backend cannot run on this machine, with the remedy; None if it can."""

    @hookspec(firstresult=True)
    def backend_device(self) -> Device | None:
        """The device that the backend computes on."""

    @hookspec(firstresult=True)
    def backend_ops(self) -> Kernels | None:
        """The backend's kernels, by op name. The reference serves the ops left out."""

    @hookspec(firstresult=True)
    def backend_recorder(self) -> Recorder | None:
        """A new recorder, whose graphs may share memory. Without one, every step runs eagerly."""

    @hookspec(firstresult=True)
    def backend_device_count(self) -> int | None:
        """How many devices this host has. By default, torch's module for the device is asked."""

    @hookspec(firstresult=True)
    def backend_memory(self, index: int) -> Memory | None:
        """The memory of one of those devices. By default, torch's `mem_get_info` is asked."""

    @hookspec(firstresult=True)
    def backend_collectives(self, group: Any) -> Collectives | None:
        """Joins the ranks of a gloo `group`, which all call this. Without it, they use the host."""
