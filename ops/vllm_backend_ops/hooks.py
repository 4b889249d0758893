"""The hooks that a backend implements. A backend is a pluggy plugin, named by its entry point."""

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
    """The device that a backend computes on."""

    description: str
    """One line for the start-up log."""
    type: str = "cpu"
    """The torch device type of the tensors that the kernels take."""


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
