"""The chip's memory. Its tensors have addresses that the host cannot read.

Each hides a storage of the host's, which only code that runs "on the chip" is given.
"""

import os
import weakref

import torch
from torch import Tensor

TYPE = "sim"
TOTAL_BYTES = int(os.environ.get("SIM_MEMORY_MIB", 2048)) << 20
HOST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
"""These select the host's kernel of an op. Those of views only do arithmetic on addresses."""

_next_address = 1 << 62  # No processor maps this, so reading it would crash.
_used_bytes = 0
_process: int | None = None


def free_bytes() -> int:
    global _process
    if (_process := _process or os.getpid()) != os.getpid():  # As with a GPU's driver.
        raise RuntimeError("A fork cannot use the chip that its parent has opened.")
    return TOTAL_BYTES - _used_bytes


def adopt(host: Tensor, storage: torch.UntypedStorage | None = None) -> Tensor:
    """Returns the chip's tensor that hides `host`, in new memory or in this `storage`."""
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return point(tensor, host, storage)


def point(tensor: Tensor, host: Tensor, storage: torch.UntypedStorage | None = None) -> Tensor:
    storage = _allocate(host.untyped_storage()) if storage is None else storage
    place = storage, host.storage_offset(), host.shape, host.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(HOST_KEYS, tensor, *place)
    return tensor


def hidden(tensor: Tensor) -> Tensor:
    """Returns the host's tensor that one of the chip's hides."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    storage = vars(tensor.untyped_storage()).get("hidden") or host.untyped_storage()
    return host.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _allocate(host: torch.UntypedStorage) -> torch.UntypedStorage:
    global _next_address
    if (size := host.nbytes()) > free_bytes():
        raise torch.OutOfMemoryError(f"The chip has {free_bytes():,} bytes free, not {size:,}.")
    storage = torch._C._construct_storage_from_data_pointer(
        _next_address, torch.device(TYPE, 0), size
    )
    vars(storage)["hidden"] = host
    _next_address += size + 256 - size % 256
    _count(size)
    weakref.finalize(storage, _count, -size)
    return storage


def _count(change: int) -> None:
    global _used_bytes
    _used_bytes += change
