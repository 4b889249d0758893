"""Fixes how vLLM's engine and workers wait for each other's messages."""

import time
from collections.abc import Sized
from typing import Any

from vllm_backend_plugin import compat
from vllm_backend_plugin.patching import Method, PatchSet

QUEUE_PATCHES = PatchSet(
    "vLLM waits by spinning for a second, on cores that workers need; and a wait for another host "
    "does not end when a worker dies."
)
_POLL_MILLISECONDS = 20
_MODULE = "vllm.distributed.device_communicators.shm_broadcast"


@QUEUE_PATCHES.wraps(f"{_MODULE}.SpinCondition.__init__")
def _spin_briefly(
    original: Method,
    self: Any,
    is_reader: bool,
    context: Any,
    notify_address: str,
    busy_loop_s: float = 0.001,
) -> None:
    original(self, is_reader, context, notify_address, busy_loop_s)


@QUEUE_PATCHES.replaces(f"{_MODULE}.MessageQueue.spin_until_readable")
def _sleep_until_readable(self: Any, pending: Sized, deadline: float) -> None:
    """Sleeps until a message arrives, or briefly, so the engine can look for new requests."""
    if self._is_remote_reader:
        self.remote_socket.poll(timeout=_POLL_MILLISECONDS)
    elif compat.awaits_overflow(self):
        self.local_socket.poll(timeout=_POLL_MILLISECONDS)
    else:
        self._spin_condition.wait(timeout_ms=_POLL_MILLISECONDS)


@QUEUE_PATCHES.wraps(f"{_MODULE}.MessageQueue.dequeue")
def _dequeue_until_shutdown(
    original: Method, self: Any, timeout: float | None = None, indefinite: bool = False
) -> Any:
    start = time.monotonic()
    while self._is_remote_reader and not self.remote_socket.poll(timeout=200):
        if self.shutting_down:
            raise RuntimeError("The executor shut down while it waited for another host.")
        if timeout is not None and time.monotonic() - start > timeout:
            raise TimeoutError
    return original(self, timeout, indefinite)


NAME_PATCHES = PatchSet("vLLM's queues keep their files in /dev/shm, which `kill -9` would leave.")


@NAME_PATCHES.wraps(f"{_MODULE}.MessageQueue.wait_until_ready")
def _unlink_once_open(original: Method, self: Any) -> None:
    original(self)
    for memory in (self.buffer, self.tensor_arena):
        if memory is not None and memory.is_creator:
            memory.shared_memory.unlink()
            memory.is_creator = False  # or it would be unlinked again
