"""Runs fewer threads while other processes keep our cores busy.

A step's threads wait for each other hundreds of times, so one that has lost its core stalls them
all. Two busy servers do better with half of the threads each.
"""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_WINDOW_SECONDS = 0.25
"""Linux counts processor time in hundredths of a second, so a shorter look would be noise."""
_LOST_CORE = 0.65
"""Others must take this share of a core to cost us a thread. Our own API server takes less."""
_RUNNING_FREELY = 0.8
"""A thread that runs for this share of its steps has lost nothing: others only fill its gaps."""
_LEAST_SHARE = 0.25
"""Or processes that never give way would squeeze us down to one thread."""


def busy_seconds(cpus: set[int], stat: str) -> float:
    """How long the CPUs have worked, by /proc/stat. Work of low priority gives way, and is idle."""
    names = {f"cpu{cpu}" for cpu in cpus}
    rows = (row for line in stat.splitlines() if (row := line.split()) and row[0] in names)
    return sum(int(user) + int(system) for _, user, _, system, *_ in rows) / os.sysconf(
        "SC_CLK_TCK"
    )


def fair_threads(most: int, cpus: int, taken: float) -> int:
    """The threads that fit on `cpus`, of which other processes take `taken`."""
    free = cpus - math.floor(taken + 1 - _LOST_CORE)
    return min(most, max(free, math.ceil(_LEAST_SHARE * most)))


class CoreSharing:
    """Sets torch's thread count before each step. Our kernels give the same bits with any."""

    def __init__(self, most: int) -> None:
        self._most = self._threads = most
        self._cpus = os.sched_getaffinity(0)
        self._last_step_end = self._window_start = -math.inf
        self._others_seconds = self._step_seconds = self._running_seconds = 0.0

    @contextmanager
    def step(self) -> Iterator[None]:
        if (start := time.monotonic()) - self._window_start >= _WINDOW_SECONDS:
            self._adapt(start)
        running = time.thread_time()
        yield
        self._last_step_end = time.monotonic()
        self._step_seconds += self._last_step_end - start
        self._running_seconds += time.thread_time() - running

    def _adapt(self, now: float) -> None:
        others = busy_seconds(self._cpus, Path("/proc/stat").read_text()) - time.process_time()
        taken = (others - self._others_seconds) / (now - self._window_start)
        threads = fair_threads(self._most, len(self._cpus), taken)
        if now - self._last_step_end >= _WINDOW_SECONDS:
            threads = self._most  # While we were idle, others were right to take everything.
        elif self._running_seconds >= _RUNNING_FREELY * self._step_seconds:
            threads = max(threads, self._threads)
        if threads != self._threads:
            torch.set_num_threads(threads)
        self._threads, self._window_start, self._others_seconds = threads, now, others
        self._step_seconds = self._running_seconds = 0.0
