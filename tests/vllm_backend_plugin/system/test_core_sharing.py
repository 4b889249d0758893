"""A worker gives up threads to busy neighbours, and takes them back."""

import os
import subprocess
import sys
import time

import pytest
import torch

from vllm_backend_plugin.system import core_sharing
from vllm_backend_plugin.system.core_sharing import CoreSharing, busy_seconds, fair_threads

STAT = """cpu  900 900 900 900 0 0 0 900 0 0
cpu0 100 700 20 900 0 0 0 300 0 0
cpu1 300 0 40 900 0 0 0 300 0 0
cpu10 500 0 60 900 0 0 0 300 0 0
intr 5 6 7 8

"""


def test_only_our_cpus_count_and_no_nice_or_stolen_time():
    assert busy_seconds({0, 1}, STAT) * os.sysconf("SC_CLK_TCK") == pytest.approx(460)


@pytest.mark.parametrize(
    ("most", "cpus", "taken", "threads"),
    [
        (2, 2, 0.4, 2),  # its own API server
        (2, 2, 0.9, 1),
        (2, 2, -0.2, 2),  # The two clocks differ.
        (32, 32, 16.1, 16),
        (32, 32, 31, 8),
        (16, 32, 16, 16),  # Each core has a second logical CPU.
        (4, 64, 30, 4),  # a quota
    ],
)
def test_the_fair_count(most, cpus, taken, threads):
    assert fair_threads(most, cpus, taken) == threads


def test_it_gives_way_to_busy_processes_and_starts_anew_after_a_rest(set_threads):
    def step():
        with sharing.step():
            time.sleep(0.01)
        return torch.get_num_threads()

    cpus = len(os.sched_getaffinity(0))
    set_threads(most := cpus + 1)
    sharing, deadline = CoreSharing(most), time.monotonic() + 60
    spin = [sys.executable, "-c", "while True: pass"]
    neighbours = [subprocess.Popen(spin) for _ in range(cpus)]
    try:
        while step() >= max(cpus, 2):
            assert time.monotonic() < deadline
        time.sleep(0.3)
        assert step() == most
    finally:
        for each in neighbours:
            each.kill()
            each.wait()


def test_neighbours_that_only_fill_its_gaps_cost_it_no_thread(set_threads, monkeypatch):
    # Every CPU seems busy with others, and yet its own thread runs all the time.
    monkeypatch.setattr(core_sharing, "busy_seconds", lambda cpus, _: 2 * len(cpus) * time.time())
    monkeypatch.setattr(time, "thread_time", time.monotonic)
    set_threads(4)
    sharing = CoreSharing(4)
    for _ in range(12):
        with sharing.step():
            time.sleep(0.05)
        assert torch.get_num_threads() == 4
