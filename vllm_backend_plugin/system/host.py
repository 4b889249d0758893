"""The cores and the memory that this process may use."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.system import cgroups

_CPU_TOPOLOGY = Path("/sys/devices/system/cpu")


Core = frozenset[int]
"""The logical CPUs of one physical core. A second one adds no multipliers or bandwidth."""


def worker_cores(index: int = 0, workers: int = 1) -> list[Core]:
    """Returns one worker's share of the cores, within one NUMA node unless it is alone."""
    nodes = _cores_by_node()
    if workers == 1:
        return [core for node in nodes for core in node]
    # Neighbouring ranks talk most, so they share a node.
    node_of = [worker * min(len(nodes), workers) // workers for worker in range(workers)]
    cores = nodes[node_of[index]]
    place, places = index - node_of.index(node_of[index]), node_of.count(node_of[index])
    first, end = len(cores) * place // places, len(cores) * (place + 1) // places
    return cores[first : max(end, first + 1)]


def chosen_thread_count() -> int | None:
    """Returns the user's OMP_NUM_THREADS."""
    chosen = os.environ.get("OMP_NUM_THREADS", "").strip()
    if not chosen or os.environ.get(OMP_NUM_THREADS_SET_BY_VLLM) == "1":
        return None
    if not chosen.isdecimal() or int(chosen) < 1:
        raise RefusalError(f"OMP_NUM_THREADS is {chosen!r}. Set a positive number, or unset it.")
    return int(chosen)


def thread_count(index: int = 0, workers: int = 1) -> int:
    """Returns the user's choice, or else the worker's core count within the CPU quota."""
    if chosen := chosen_thread_count():
        return chosen
    cores, quota = len(worker_cores(index, workers)), cgroups.cpu_quota()
    return max(1, min(cores, int(quota) // workers)) if quota else cores


def bind(cores: list[Core]) -> None:
    """Keeps every thread on `cores`. Linux then takes new memory from their NUMA node."""
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, frozenset().union(*cores))


def node_count() -> int:
    """Counts the NUMA nodes on which this process may run."""
    return len(_cores_by_node())


def own_node() -> str | None:
    """Names the NUMA node to which this process is kept, if the host has others."""
    own = {_node_of(_CPU_TOPOLOGY / f"cpu{cpu}") for cpu in os.sched_getaffinity(0)}
    every = set(map(_node_of, _CPU_TOPOLOGY.glob("cpu[0-9]*")))
    return own.pop() if len(own) == 1 < len(every) else None


def _node_of(cpu: Path) -> str:
    return next((link.name for link in cpu.glob("node[0-9]*")), "")


def _cores_by_node() -> list[list[Core]]:
    """Groups the usable cores by NUMA node. With no topology, all CPUs are cores of one node."""
    nodes: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = _CPU_TOPOLOGY / f"cpu{cpu}"
        node, siblings = _node_of(folder), folder / "topology/thread_siblings_list"
        nodes[node][siblings.read_text() if siblings.exists() else str(cpu)].add(cpu)
    return [[frozenset(cpus) for cpus in node.values()] for node in nodes.values()]


def total_memory() -> int:
    total = psutil.virtual_memory().total
    return min(total, cgroups.memory_limit() or total)


def used_memory() -> int:
    return psutil.Process().memory_info().rss


def free_memory(workers: int) -> int:
    """Returns the free bytes that fall to this one of the host's `workers`."""
    free = psutil.virtual_memory().available
    if (in_group := cgroups.free_memory()) is not None:
        free = min(free, in_group)
    # Linux counts mapped files as available, but every step reads ours.
    unshared = free // workers - psutil.Process().memory_info().shared
    return min(unshared, total_memory() // workers - used_memory())
