"""Ends vLLM's child processes with their parent."""

import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.process import BaseProcess

import psutil

_VLLM_PROCESS_NAMES = "EngineCore", "VllmWorker", "ApiServer", "VLLM_DP_Coordinator"
_GRACE_SECONDS = 5


@cache
def tie_processes_to_their_parents() -> None:
    """Makes this process, if vLLM spawned it, and vLLM's forks of it exit with their parents."""
    _follow_parent()
    multiprocessing.util.register_after_fork(_follow_parent, lambda follow: follow())


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent and multiprocessing.current_process().name.startswith(_VLLM_PROCESS_NAMES):
        if threading.current_thread() is threading.main_thread():
            signal.set_wakeup_fd(-1)  # or our signals would reach the parent's event loop
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # Until vLLM has its handler.
                signal.signal(signal.SIGTERM, _raise_system_exit)
        threading.Thread(target=_exit_when_orphaned, args=[parent.pid], daemon=True).start()


def _raise_system_exit(number: int, _frame: object) -> None:
    """Ends the process by an exception, so that its temporary files are removed."""
    raise SystemExit(128 + number)


def _exit_when_orphaned(parent_pid: int) -> None:
    # A pipe would not tell, since every later fork of the parent holds it open.
    while os.getppid() == parent_pid:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


@contextmanager
def ending_workers_of(engines: Iterable[BaseProcess]) -> Iterator[None]:
    """Kills the workers that outlive the block. One that hangs cannot follow its parent itself."""
    workers = []
    for engine in engines:
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(engine.pid).children() if engine.is_alive() else []
            workers += [each for each in children if "::Worker" in each.name()]
    yield
    for worker in psutil.wait_procs(workers, _GRACE_SECONDS)[1]:
        with suppress(psutil.NoSuchProcess):
            worker.kill()
