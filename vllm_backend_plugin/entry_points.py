"""What vLLM calls, in each of its processes. Imports wait until they are needed."""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

from vllm_backend_errors import RefusalError
from vllm_backend_plugin import compat
from vllm_backend_plugin.system.garbage import collect_as_usual

_PLATFORM = "vllm_backend_plugin.engine.platform.HostPlatform"


def detect_platform() -> str | None:
    """Offers our platform where vLLM has no device, or where the user has named a backend.

    vLLM turns an exception here into a warning, so the settings are checked later.
    """
    from vllm import envs
    from vllm.platforms import builtin_platform_plugins

    from vllm_backend_ops.registry import requested_backend

    backend = requested_backend()
    if backend == "off" or _version_fault():
        return None
    plugins = (
        entry.load
        for entry in entry_points(group="vllm.platform_plugins")
        if entry.module != __name__
        and (envs.VLLM_PLUGINS is None or entry.name in envs.VLLM_PLUGINS)
    )
    if _any_active(plugins):  # vLLM allows only one
        return None
    built_in = (lambda probe=probe: probe for probe in builtin_platform_plugins.values())
    return _PLATFORM if backend != "auto" or not _any_active(built_in) else None


def _any_active(probe_loaders: Iterable[Callable[[], Any]]) -> bool:
    for load_probe in probe_loaders:
        with suppress(Exception):  # vLLM runs the same probe, reports it, and sees no device
            if load_probe()():
                return True
    return False


def _version_fault() -> str | None:
    if (installed := compat.installed_release()) in (supported := compat.VLLM_RELEASES):
        return None
    if os.environ.get("VBP_ANY_VLLM") == "1":
        return None
    return (
        f"vllm-backend-plugin supports vLLM {' and '.join(supported)}, and {installed} is "
        f"installed. Run `pip install 'vllm=={supported[-1]}.*'`, or set VBP_BACKEND=off to do "
        "without the plugin."
    )


def register() -> None:
    """Adds SmoothQuant and the families that vLLM lacks; and on our platform, its patches."""
    try:
        _register()
    finally:
        collect_as_usual()


def _register() -> None:
    from vllm_backend_ops.registry import load_backend, requested_backend

    if (backend := requested_backend()) == "off":
        return
    from vllm.platforms import current_platform, vllm_version_matches_substr

    if fault := _version_fault():
        if backend != "auto" or current_platform.is_unspecified():
            raise _refusal(fault)
        warnings.warn(fault, stacklevel=1)  # vLLM has a device, and can do without us
        return

    if os.environ.get("VLLM_TARGET_DEVICE", "").lower() == "cpu" and (
        backend != "auto" or not vllm_version_matches_substr("cpu")
    ):
        raise _refusal(
            "VLLM_TARGET_DEVICE=cpu makes vLLM skip vllm-backend-plugin for the kernels of its own "
            "CPU build. Unset it, or set VBP_BACKEND=off if that is what you want."
        )

    from vllm_backend_plugin.engine.platform import HostPlatform

    if isinstance(current_platform, HostPlatform):
        _register_as_host()
        return
    device = current_platform.device_type
    if backend != "auto" and (own := load_backend().device.type) != device:
        raise _refusal(
            f"Backend {backend!r} computes on {own}, but vLLM's active platform is for {device}. "
            "Unset VBP_BACKEND; or, if that is a plugin, set VLLM_PLUGINS=vllm_backend."
        )

    from vllm_backend_plugin.guest import join

    join(device)


def _refusal(message: str) -> RefusalError:
    from vllm_backend_plugin.startup.terminal import shorten_refusals

    shorten_refusals()
    return RefusalError(message)


def _register_as_host() -> None:
    from vllm_backend_plugin.patches import apply_patches
    from vllm_backend_plugin.patches.required.families import register_families
    from vllm_backend_plugin.startup.schemes import register_formats
    from vllm_backend_plugin.startup.terminal import shorten_refusals
    from vllm_backend_plugin.system.orphans import tie_processes_to_their_parents

    shorten_refusals()
    tie_processes_to_their_parents()
    register_formats()
    register_families(replace=True)
    apply_patches("process")
