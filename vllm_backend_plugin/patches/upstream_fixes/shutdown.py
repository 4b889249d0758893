"""Ends a server in good order, and with status 0 only if it was asked to stop."""

import sys
import threading
from collections.abc import Awaitable
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn
from weakref import WeakSet

from vllm import envs
from vllm.v1.utils import shutdown

from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.system.orphans import ending_workers_of

STATUS_PATCHES = PatchSet(
    "vLLM exits with status 0 when its engine or a worker has died, so a supervisor does not start "
    "it again."
)
_LAUNCHERS = "vllm.entrypoints.launchers"
_asked_to_stop: WeakSet[Any] = WeakSet()


def _exit_as_failed() -> NoReturn:
    sys.exit("error: The server has stopped, because its engine or a worker has ended.")


@STATUS_PATCHES.wraps("vllm.v1.engine.async_llm.AsyncLLM.shutdown")
@STATUS_PATCHES.wraps(f"{_LAUNCHERS}.dp_supervisor.DPSupervisor._handle_signal")
def _note_stop_request(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    _asked_to_stop.add(self)
    original(self, *args, **kwargs)


@STATUS_PATCHES.wraps(f"{_LAUNCHERS}.api_server.entry.build_and_serve")
async def _serve(original: Method, engine_client: Any, *args: Any, **kwargs: Any) -> Any:
    """Makes the server's shutdown exit with an error if its engine died without being stopped."""
    closing: Awaitable[None] = await original(engine_client, *args, **kwargs)

    async def close_as_failed() -> None:
        await closing
        _exit_as_failed()

    failed = engine_client.errored and engine_client not in _asked_to_stop
    return close_as_failed() if failed else closing


@STATUS_PATCHES.wraps(f"{_LAUNCHERS}.dp_supervisor.DPSupervisor.run")
async def _supervise_servers(original: Method, self: Any) -> None:
    await original(self)
    if self not in _asked_to_stop:
        _exit_as_failed()


@STATUS_PATCHES.wraps("vllm.v1.executor.multiproc_executor.MultiprocExecutor.start_worker_monitor")
def _watch_workers(original: Method, self: Any, inline: bool = False) -> None:
    original(self, inline)
    if inline:  # A headless host waits here, and a signal would have raised.
        _exit_as_failed()


@STATUS_PATCHES.wraps("vllm.v1.engine.utils.CoreEngineProcManager.monitor_engine_liveness")
def _watch_engines(original: Method, self: Any) -> None:
    original(self)
    if threading.current_thread() is threading.main_thread():  # as on a headless host
        _exit_as_failed()


@STATUS_PATCHES.replaces("vllm.v1.engine.utils._exited_cleanly")
def _exited_cleanly(proc: BaseProcess) -> bool:
    """Counts any exit that vLLM did not ask for as a failure, or API servers would run on."""
    return False


GRACE_PATCHES = PatchSet(
    "With no requests to wait for, vLLM kills its processes before they can tidy up. And it "
    "leaves a worker that hangs, if that worker's engine ends first."
)


@GRACE_PATCHES.replaces("vllm.v1.utils.shutdown")
@GRACE_PATCHES.replaces("vllm.v1.engine.utils.shutdown")
@GRACE_PATCHES.replaces("vllm.v1.engine.coordinator.shutdown")
def _stop_processes(procs: list[BaseProcess], timeout: float | None = None) -> None:
    with ending_workers_of(procs):
        shutdown(procs, timeout or envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS)
