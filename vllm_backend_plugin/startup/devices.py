"""Sees to it that each of this host's workers can have a device of its own."""

import os

from vllm import envs
from vllm.config import ParallelConfig

from vllm_backend_errors import RefusalError
from vllm_backend_ops.registry import load_backend


def require_devices(parallel: ParallelConfig) -> None:
    if (backend := load_backend()).is_on_host:
        return
    # This process asks the devices for their memory, after which no fork of it could use them.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    envs.disable_envs_cache()
    workers = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
    if (count := backend.device_count()) < workers:
        raise RefusalError(
            f"{workers} workers need a device each, and the backend {backend.name!r} has {count}. "
            "Use fewer ranks, stages or replicas."
        )
