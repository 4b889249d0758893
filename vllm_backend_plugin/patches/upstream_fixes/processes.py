"""Chooses safely between fork and spawn, and wakes a client whose engine process has died."""

import os
from typing import Any

import torch.distributed
from vllm import envs
from vllm.ray.lazy_utils import is_in_ray_actor
from vllm.utils import system_utils
from vllm.v1.engine.exceptions import EngineDeadError

from vllm_backend_plugin.patching import Method, PatchSet

PROCESS_PATCHES = PatchSet(
    "vLLM would fork a process whose process groups are alive, and spawn for the sake of a GPU "
    "that is not there."
)
_maybe_force_spawn = system_utils._maybe_force_spawn


@PROCESS_PATCHES.replaces(f"{system_utils.__name__}._maybe_force_spawn")
@PROCESS_PATCHES.replaces("vllm.v1.executor.multiproc_executor._maybe_force_spawn")
def _spawn_if_fork_is_unsafe() -> None:
    """Spawns only where a fork is unsafe. vLLM also would under WSL, or after a mere GPU query."""
    if torch.distributed.is_initialized():  # A child would inherit the groups without threads.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        envs.disable_envs_cache()  # An engine in this process has cached the old value.
    elif is_in_ray_actor() or torch.cuda.is_initialized():
        _maybe_force_spawn()


DEATH_PATCHES = PatchSet(
    "vLLM leaves a script waiting for ever if its engine is killed, as it is when memory runs out."
)


@DEATH_PATCHES.wraps("vllm.v1.engine.core_client.SyncMPClient.shutdown")
def _wake_waiters(shutdown: Method, self: Any, timeout: float | None = None) -> None:
    shutdown(self, timeout)
    self.outputs_queue.put_nowait(EngineDeadError())
    while self.utility_results:
        _, awaited = self.utility_results.popitem()
        awaited.set_exception(EngineDeadError())
