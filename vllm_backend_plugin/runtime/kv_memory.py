"""The KV cache's memory, and how much of it there is."""

from vllm.config import CacheConfig

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.system import host

GIB = 1 << 30
DEFAULT_LIMIT = 4 * GIB


def kv_cache_bytes(config: CacheConfig, workers: int) -> int:
    """Sizes the cache of one of this host's `workers`, once its weights are loaded."""
    free = max(0, host.free_memory(workers))
    if config.kv_cache_memory_bytes is not None:
        flag, size = "--kv-cache-memory-bytes", config.kv_cache_memory_bytes
    elif config.gpu_memory_utilization is not None:
        share = int(config.gpu_memory_utilization * host.total_memory()) // workers
        flag, size = "--gpu-memory-utilization", share - host.used_memory()
    else:
        return min(DEFAULT_LIMIT, free // 2)
    if not 0 < size <= free:
        raise RefusalError(
            f"{flag} leaves {size / GIB:.2f} GiB for the KV cache, which must be above 0 and "
            f"within the {free / GIB:.2f} GiB that are free. Change the flag, or leave it out."
        )
    return size
