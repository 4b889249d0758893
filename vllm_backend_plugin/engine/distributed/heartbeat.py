"""Ends a worker that has lost the other hosts.

vLLM watches only the workers that it started itself, so one on another host would wait for ever.
Once a worker has gone, vLLM fails the requests and ends the rest of its host's processes.
"""

import os
import threading
from datetime import timedelta
from typing import Any

import torch.distributed
from vllm.logger import init_logger

logger = init_logger(f"vllm.{__name__}")

_INTERVAL_SECONDS = 1


class Heartbeat:
    def __init__(self, timeout_seconds: int) -> None:
        """Starts the heartbeat. Every worker must do so at the same point."""
        self._stopped = threading.Event()
        self._timeout_seconds = timeout_seconds
        # A group of its own, since the others are silent while the server is idle or busy.
        self._group: Any = torch.distributed.new_group(
            backend="gloo", timeout=timedelta(seconds=timeout_seconds)
        )
        threading.Thread(target=self._beat, name="Heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _beat(self) -> None:
        # vLLM changes the default dtype while it loads, which the hosts end at different times.
        beat = torch.zeros(1, dtype=torch.float32)
        try:
            while not self._stopped.wait(_INTERVAL_SECONDS):
                torch.distributed.all_reduce(beat, group=self._group)
        except RuntimeError as error:
            if not self._stopped.is_set():
                logger.error(
                    "Stopping, because another worker has ended, or its host has been silent for "
                    "%d s (link_timeout_seconds). Start every host again. %s",
                    self._timeout_seconds,
                    error,
                )
                os._exit(1)  # the main thread may be stuck in a collective, deaf to signals
