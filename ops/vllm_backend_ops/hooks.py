"""What a backend implements. It is a pluggy plugin, named by its entry point."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import pluggy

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
    description: str
    """One line for the start-up log."""
    type: str = "cpu"
    """The torch device type of the tensors that the kernels take."""


class Graph(Protocol):
    """The kernels that a function called, on the memory that it called them with."""

    @property
    def obstacle(self) -> str | None:
        """What the function did beside calling kernels. If set, the graph cannot be replayed."""

    def replay(self) -> None: ...


class Recorder(Protocol):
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
