"""Makes vLLM's child processes safe to fork, quiet when they refuse, and missed when they die."""

import os
from typing import Any

import torch.distributed
from vllm.ray.lazy_utils import is_in_ray_actor
from vllm.utils import system_utils
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.engine.exceptions import EngineDeadError

from vllm_backend_plugin.patches.registry import Method, PatchSet
from vllm_backend_plugin.system.errors import is_refusal

PROCESS_PATCHES = PatchSet(
    "vLLM would fork a process whose process groups are alive, spawn for the sake of a GPU that "
    "is not there, and print an engine's error twice."
)
_maybe_force_spawn, _run_engine_core = (
    system_utils._maybe_force_spawn,
    EngineCoreProc.run_engine_core,
)


@PROCESS_PATCHES.replaces(f"{system_utils.__name__}._maybe_force_spawn")
@PROCESS_PATCHES.replaces("vllm.v1.executor.multiproc_executor._maybe_force_spawn")
def _spawn_only_where_a_fork_is_unsafe() -> None:
    """vLLM also spawns under WSL, and below any process that has only asked for a GPU."""
    if torch.distributed.is_initialized():  # A child would inherit the groups without threads.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    elif is_in_ray_actor() or torch.cuda.is_initialized():
        _maybe_force_spawn()


@PROCESS_PATCHES.replaces(f"{EngineCoreProc.__module__}.EngineCoreProc.run_engine_core")
def _run_engine(*args: Any, dp_rank: int = 0, local_dp_rank: int = 0, **kwargs: Any) -> None:
    try:
        _run_engine_core(*args, dp_rank=dp_rank, local_dp_rank=local_dp_rank, **kwargs)
    except Exception as error:
        if not is_refusal(error):
            raise
        raise SystemExit(1) from None  # vLLM has logged it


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
