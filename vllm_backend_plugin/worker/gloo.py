"""One gloo event loop for all of a worker's groups.

torch gives each group its own, which wakes every 10 ms. vLLM makes thirteen groups, even for one
worker, and so an idle server would use 4% of a core.
"""

import os
from typing import Any

from torch.distributed import Backend, ProcessGroup, ProcessGroupGloo

_devices: dict[int, list[Any]] = {}  # by process, since a fork leaves their threads behind


def share_event_loop() -> None:
    # A device tells connections apart only by rank, so its groups must connect one after another.
    if os.environ.get("TORCH_GLOO_LAZY_INIT", "0") == "0":
        Backend.register_backend(
            "gloo",
            _new_group,
            devices=Backend.backend_capability["gloo"],
            _backend_type=ProcessGroup.BackendType.GLOO,
        )


def _new_group(store: Any, rank: int, size: int, timeout: Any) -> ProcessGroupGloo:
    gloo: Any = ProcessGroupGloo
    devices = _devices.get(os.getpid())
    if devices is None:  # torch chooses the interfaces
        first = gloo(store, rank, size, timeout)
        _devices[os.getpid()] = first.options._devices
        return first
    options = gloo._Options()
    options._devices, options._threads, options._timeout = devices, 2 * len(devices), timeout
    return gloo(store, rank, size, options)
