"""Gives all of a worker's gloo groups one event loop."""

import os
from typing import Any

from torch.distributed import Backend, ProcessGroupGloo

from vllm_backend_plugin.patching import PatchSet

GLOO_PATCHES = PatchSet(
    "torch gives each group an event loop that wakes every 10 ms. vLLM makes thirteen groups, so "
    "an idle server would use 4% of a core.",
    "worker",
)
_devices: dict[int, list[Any]] = {}  # by process, since a fork leaves their threads behind


def _new_group(store: Any, rank: int, size: int, timeout: Any) -> ProcessGroupGloo:
    gloo: Any = ProcessGroupGloo
    devices = _devices.get(os.getpid())
    # A device tells connections apart only by rank, so its groups must connect one after another.
    if devices is None or os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0":
        first = gloo(store, rank, size, timeout)
        _devices[os.getpid()] = first.options._devices
        return first
    options = gloo._Options()
    options._devices, options._threads, options._timeout = devices, 2 * len(devices), timeout
    return gloo(store, rank, size, options)


GLOO_PATCHES.sets(
    "torch.distributed.Backend._plugins", "GLOO", Backend._BackendPlugin(_new_group, False)
)
