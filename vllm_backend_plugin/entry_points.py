"""What vLLM calls, in each of its processes. Imports wait until they are needed."""

import os
from collections.abc import Iterator
from importlib.metadata import entry_points

_PLATFORM = "vllm_backend_plugin.platform.HostPlatform"


def detect_platform() -> str | None:
    """Offers our platform where vLLM has no device, or where the user has named a backend.

    vLLM turns an exception here into a warning, so the settings are checked later.
    """
    from vllm_backend_ops.registry import requested_backend

    backend = requested_backend()
    if backend == "off" or (backend == "auto" and any(_other_platforms())):
        return None
    return _PLATFORM


def _other_platforms() -> Iterator[str | None]:
    from vllm import envs
    from vllm.platforms import builtin_platform_plugins

    probes = [lambda probe=probe: probe for probe in builtin_platform_plugins.values()] + [
        entry.load
        for entry in entry_points(group="vllm.platform_plugins")
        if entry.module != __name__
        and (envs.VLLM_PLUGINS is None or entry.name in envs.VLLM_PLUGINS)
    ]
    for load_probe in probes:
        try:
            yield load_probe()()
        except Exception:  # vLLM runs the same probe, reports it, and counts it as no device
            yield None


def register() -> None:
    """Adds SmoothQuant and the families that vLLM lacks, if our platform is the active one."""
    from vllm.platforms import current_platform, vllm_version_matches_substr

    from vllm_backend_ops.registry import requested_backend

    if requested_backend() == "off":
        return
    if os.environ.get("VLLM_TARGET_DEVICE", "").lower() == "cpu" and (
        requested_backend() != "auto" or not vllm_version_matches_substr("cpu")
    ):
        raise RuntimeError(
            "VLLM_TARGET_DEVICE=cpu makes vLLM skip vllm-backend-plugin for the kernels of its own "
            "CPU build. Unset it, or set VBP_BACKEND=off if that is what you want."
        )

    from vllm_backend_plugin.platform import HostPlatform

    if isinstance(current_platform, HostPlatform):
        from vllm_backend_models.definitions import register_definitions
        from vllm_backend_plugin.inspection import INSPECTION_PATCHES
        from vllm_backend_plugin.quantization.registration import register_int8
        from vllm_backend_plugin.queues import QUEUE_PATCHES

        register_int8()
        register_definitions()
        QUEUE_PATCHES.apply()
        INSPECTION_PATCHES.apply()
