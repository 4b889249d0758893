"""The KV cache's memory, and how much of it there is."""

import torch
from torch import Tensor
from vllm.config import CacheConfig

from vllm_backend_errors import RefusalError
from vllm_backend_ops.hooks import Memory
from vllm_backend_ops.registry import active_device
from vllm_backend_plugin.system import host
from vllm_backend_plugin.system.pages import untouched_memory

GIB = 1 << 30
DEFAULT_LIMIT = 4 * GIB
DEVICE_SHARE = 0.75
"""The default cache's share of a device's free memory. The rest is for the steps' activations."""
UNTOLD_DEFAULT = GIB
"""The default on a device that does not tell its memory."""


def cache_memory(size: int) -> Tensor:
    """Returns int8 zeros on the backend's device."""
    if (device := active_device()).type == "cpu":
        return untouched_memory(size)
    return torch.zeros(size, dtype=torch.int8, device=device)


def host_cache_bytes(config: CacheConfig, workers: int) -> int:
    """Sizes the cache of one of this host's `workers`, once its weights are loaded."""
    free = max(0, host.free_memory(workers))
    total, default = host.total_memory() // workers, min(DEFAULT_LIMIT, free // 2)
    return _as_asked(config, Memory(free, total), host.used_memory(), default)


def device_cache_bytes(config: CacheConfig, memory: Memory | None) -> int:
    """Sizes the cache on a device with its own memory, once the weights are loaded."""
    if memory:
        return _as_asked(
            config, memory, memory.total - memory.free, int(DEVICE_SHARE * memory.free)
        )
    if config.kv_cache_memory_bytes is None and config.gpu_memory_utilization is not None:
        raise RefusalError(
            "The backend does not tell its device's memory, so --gpu-memory-utilization has no "
            "meaning. Set --kv-cache-memory-bytes."
        )
    return config.kv_cache_memory_bytes or UNTOLD_DEFAULT


def _as_asked(config: CacheConfig, memory: Memory, used: int, default: int) -> int:
    if config.kv_cache_memory_bytes is not None:
        flag, size = "--kv-cache-memory-bytes", config.kv_cache_memory_bytes
    elif (share := config.gpu_memory_utilization) is not None:
        flag, size = "--gpu-memory-utilization", int(share * memory.total) - used
    else:
        return default
    free = memory.free
    if not 0 < size <= free:
        raise RefusalError(
            f"{flag} leaves {size / GIB:.2f} GiB for the KV cache, which must be above 0 and "
            f"within the {free / GIB:.2f} GiB that are free. Change the flag, or leave it out."
        )
    return size
