"""Finds the backends, chooses one, and binds its kernels to the ops."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy
import torch

from vllm_backend_ops.hooks import (
    ENTRY_POINT_GROUP,
    PROJECT,
    BackendError,
    BackendHooks,
    Collectives,
    Device,
    Kernels,
    Memory,
    Recorder,
)
from vllm_backend_ops.op import OPS

BACKEND_VARIABLE = "VBP_BACKEND"

_BUILT_IN = [
    EntryPoint(name, f"vllm_backend_ops.backends.{name}", ENTRY_POINT_GROUP)
    for name in ("cpu", "reference", "triton")
]
_platform_type: str | None = None
"""The type of device that another platform has put the model on. Ours follows the backend."""
_active_type = "cpu"


class _UnavailableError(BackendError):
    pass


@dataclass(frozen=True)
class Backend:
    """A loaded backend, whose kernels' signatures have been checked."""

    name: str
    device: Device
    kernels: Kernels
    new_recorder: Callable[[], Recorder | None] = lambda: None
    hooks: Any = None

    @property
    def is_on_host(self) -> bool:
        return self.device.type == "cpu"

    def device_count(self) -> int:
        count = self.hooks.backend_device_count()
        return count or getattr(self._module, "device_count", lambda: 1)()

    def memory(self, index: int) -> Memory | None:
        """Returns the memory of a device that has its own, if the backend or torch tells it."""
        memory, ask = (
            self.hooks.backend_memory(index=index),
            getattr(self._module, "mem_get_info", None),
        )
        return memory or (ask and Memory(*ask(index)))

    def release_unused_memory(self) -> None:
        """Has torch return the freed memory that it keeps, which the device counts as used."""
        getattr(self._module, "empty_cache", lambda: None)()

    def use_device(self, index: int) -> None:
        if self.device_count() > 1:
            self._module.set_device(index)

    def new_collectives(self, group: Any) -> Collectives | None:
        return self.hooks.backend_collectives(group=group)

    @property
    def _module(self) -> Any:
        return torch.get_device_module(self.device.type)

    def table(self) -> str:
        """Lists which backend serves which op."""
        lines = [f"{self.name} ({self.device.description}): {', '.join(sorted(self.kernels))}"]
        if left_out := sorted(OPS.keys() - self.kernels.keys()):
            lines.append(f"reference (PyTorch): {', '.join(left_out)}")
        return "\n".join(lines)


def compute_on(device_type: str) -> None:
    """Allows only the backends for this type of torch device, which another platform drives."""
    global _platform_type
    _platform_type = device_type


def active_device() -> torch.device:
    """Returns the device of the selected backend."""
    return torch.empty(0, device=_active_type).device


def requested_backend() -> str:
    return os.environ.get(BACKEND_VARIABLE, "").strip() or "auto"


def select_backend(name: str | None = None) -> Backend:
    """Loads a backend, by default the one that VBP_BACKEND names, and binds every op."""
    global _active_type
    backend = load_backend(name)
    if _platform_type not in (None, backend.device.type) and not name:
        raise BackendError(
            f"Backend {backend.name!r} computes on {backend.device.type}, but the model is on "
            f"{_platform_type}. Unset {BACKEND_VARIABLE}, or name a backend for that."
        )
    _active_type = backend.device.type
    for op in OPS.values():
        op.kernel = backend.kernels.get(op.name, op.reference)
        op.has_kernel = op.name in backend.kernels
    return backend


def load_backend(name: str | None = None) -> Backend:
    """Loads and checks a backend, without binding its kernels to the ops."""
    name = name or requested_backend()
    installed = _installed()
    if name == "auto":
        return _load_automatically(installed)
    if name not in installed:
        raise BackendError(
            f"No backend is called {name!r}. Set {BACKEND_VARIABLE} to auto or to one of "
            f"{', '.join(installed)}, or install the package that provides it."
        )
    return _load(installed[name])


def _installed() -> dict[str, EntryPoint]:
    installed: dict[str, EntryPoint] = {}
    for entry in (*_BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP)):
        if (other := installed.setdefault(entry.name, entry)) is not entry:
            raise BackendError(
                f"Two backends are called {entry.name!r}: {other.value} and {entry.value}. "
                "Uninstall one of them."
            )
    return installed


def _load_automatically(installed: dict[str, EntryPoint]) -> Backend:
    """Loads the one vendor's backend that can run here, or else `cpu` or `triton`."""
    usable = []
    for entry in installed.values():
        if entry not in _BUILT_IN:
            try:
                usable.append(_load(entry))
            except _UnavailableError:
                continue
    usable = [backend for backend in usable if _platform_type in (None, backend.device.type)]
    if len(usable) > 1:
        names = ", ".join(backend.name for backend in usable)
        raise BackendError(
            f"Several backends can run here: {names}. Set {BACKEND_VARIABLE} to one."
        )
    own = "cpu" if _platform_type in (None, "cpu") else "triton"
    return usable[0] if usable else _load(installed[own])


def _load(entry: EntryPoint) -> Backend:
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(BackendHooks)
    try:
        manager.register(entry.load(), entry.name)
        manager.check_pending()
        if not (reason := manager.hook.backend_unavailable_reason()):
            device, kernels = manager.hook.backend_device(), manager.hook.backend_ops()
    except Exception as error:
        raise BackendError(
            f"Backend {entry.name!r} ({entry.value}) failed to load: {error}. Reinstall it, or set "
            f"{BACKEND_VARIABLE} to another backend."
        ) from error
    if reason:
        raise _UnavailableError(f"Backend {entry.name!r} cannot run here: {reason}")
    if device is None or kernels is None:
        raise BackendError(f"Backend {entry.name!r} must implement backend_device and backend_ops.")
    _check_kernels(entry.name, kernels)
    return Backend(entry.name, device, kernels, manager.hook.backend_recorder, manager.hook)


def _check_kernels(backend: str, kernels: Kernels) -> None:
    for name, kernel in kernels.items():
        if name not in OPS:
            raise BackendError(
                f"Backend {backend!r} offers {name!r}, which is no op. The ops: {', '.join(OPS)}."
            )
        expected, actual = _parameters(OPS[name].reference), _parameters(kernel)
        if actual != expected:
            raise BackendError(
                f"Backend {backend!r} defines {name}{actual}, but the op is {name}{expected}."
            )
    if "pack_int8_weight" in kernels and "int8_linear" not in kernels:
        raise BackendError(
            f"Backend {backend!r} offers pack_int8_weight, so it must offer the int8_linear that "
            "reads its layout."
        )


def _parameters(function: Callable[..., Any]) -> inspect.Signature:
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
