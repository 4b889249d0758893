"""The cores and the memory that this process may use."""

import os
from pathlib import Path

import psutil
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM, available_cpu_count

_CPU_TOPOLOGY = Path("/sys/devices/system/cpu")


def thread_count(workers: int) -> int:
    """For each of this host's `workers`: the user's choice, or else a share of its cores."""
    chosen = os.environ.get("OMP_NUM_THREADS", "").strip()
    if chosen and os.environ.get(OMP_NUM_THREADS_SET_BY_VLLM) != "1":
        if not chosen.isdecimal() or int(chosen) < 1:
            raise ValueError(f"OMP_NUM_THREADS is {chosen!r}. Set a positive number, or unset it.")
        return int(chosen)
    return max(1, min(_physical_cores(), available_cpu_count()) // workers)


def _physical_cores() -> int:
    """A core's second hardware thread adds no multipliers and no bandwidth."""

    def core(cpu: int) -> str:
        siblings = _CPU_TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list"
        return siblings.read_text() if siblings.exists() else str(cpu)

    return len({core(cpu) for cpu in os.sched_getaffinity(0)})


def total_memory() -> int:
    total = psutil.virtual_memory().total
    return min(total, get_cgroup_memory_limit() or total)


def used_memory() -> int:
    return psutil.Process().memory_info().rss


def free_memory() -> int:
    return min(psutil.virtual_memory().available, total_memory() - used_memory())
