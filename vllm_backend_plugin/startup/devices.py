"""Checks that each of this host's workers can have a device of its own."""

from vllm.config import ParallelConfig

from vllm_backend_errors import RefusalError
from vllm_backend_ops.registry import load_backend


def require_devices(parallel: ParallelConfig) -> None:
    backend = load_backend()
    workers = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
    if not backend.is_on_host and (count := backend.device_count()) < workers:
        raise RefusalError(
            f"{workers} workers need a device each, and the backend {backend.name!r} has {count}. "
            "Use fewer ranks, stages or replicas."
        )
