"""Checks the host, the installed packages and the environment."""

import os
import platform
import warnings
from importlib.metadata import version

from vllm import envs

from vllm_backend_errors import RefusalError
from vllm_backend_ops import BackendError
from vllm_backend_ops.op import OPS
from vllm_backend_ops.registry import load_backend, requested_backend
from vllm_backend_plugin import entry_points, patching
from vllm_backend_plugin.cli.diagnosis import Report
from vllm_backend_plugin.patches import patch_sets
from vllm_backend_plugin.startup.memory import free_shared_memory, require_shared_memory
from vllm_backend_plugin.system import cgroups, host

_HARMFUL_VARIABLES = {
    "OMP_WAIT_POLICY": "changes how idle threads wait",
    "OMP_PROC_BIND": "may put several workers' threads on one core",
    "GOMP_CPU_AFFINITY": "may put several workers' threads on one core",
    "VLLM_CPU_KVCACHE_SPACE": "is for vLLM's own CPU build; here it is --kv-cache-memory-bytes",
    "VLLM_CPU_OMP_THREADS_BIND": "is for vLLM's own CPU build; here it is taskset or a cpuset",
}


def examine_machine(report: Report, workers: int) -> None:
    packages = "vllm-backend-plugin", "vllm", "torch", "transformers"
    report.sections["versions"] = {"python": platform.python_version()} | {
        name: version(name) for name in packages
    }
    _examine_host(report, workers)
    _examine_environment(report)  # first: it tells the registry what device vLLM is on
    _examine_backend(report)
    if not report.errors:
        _examine_patches(report)


def _examine_host(report: Report, workers: int) -> None:
    cores, quota = len(host.worker_cores()), cgroups.cpu_quota()
    try:
        threads = host.thread_count(0, workers)
    except RefusalError as error:
        threads = 0
        report.errors.append(str(error))
    report.sections["host"] = {
        "cpus": len(os.sched_getaffinity(0)),
        "physical_cores": cores,
        "numa_nodes": host.node_count(),
        "cpu_quota": quota,
        "threads_per_worker": threads,
        "memory_bytes": host.total_memory(),
        "memory_limit_bytes": cgroups.memory_limit(),
        "shared_memory_bytes": free_shared_memory(),
    }
    if threads * workers > (usable := max(1, min(cores, int(quota or cores)))):
        report.warnings.append(
            f"{threads * workers} threads would wait for each other on {usable} cores. Unset "
            "OMP_NUM_THREADS, use fewer workers, or give the server more cores."
        )
    try:
        require_shared_memory(workers)
    except RefusalError as error:
        report.errors.append(str(error))


def _examine_backend(report: Report) -> None:
    if requested_backend() == "off":
        report.errors.append("VBP_BACKEND is off. Unset it.")
        return
    try:
        backend = load_backend()
    except BackendError as error:
        report.errors.append(str(error))
        return
    report.sections["backend"] = {"name": backend.name, "device": backend.device.description}
    if not backend.is_on_host:
        report.sections["backend"]["devices"] = backend.device_count()
        if memory := backend.memory(0):
            report.sections["backend"] |= {"memory_bytes": memory.total, "free_bytes": memory.free}
    report.sections["ops"] = {
        name: backend.name if name in backend.kernels else "reference" for name in sorted(OPS)
    }
    if backend.name == "reference":
        report.warnings.append(
            "The reference backend is slow, and for checking. Unset VBP_BACKEND."
        )
    if backend.name == "cpu" and os.environ.get("VBP_ISA"):
        report.warnings.append("VBP_ISA may hold the kernels below what this CPU has. Unset it.")


def _examine_environment(report: Report) -> None:
    if envs.VLLM_PLUGINS is not None and "vllm_backend" not in envs.VLLM_PLUGINS:
        report.errors.append("VLLM_PLUGINS leaves out vllm_backend. Add it, or unset the variable.")
    try:
        entry_points.register()
    except RefusalError as error:
        report.errors.append(str(error))
    is_automatic = not report.errors and requested_backend() == "auto"
    if is_automatic and entry_points.detect_platform() is None:
        report.warnings.append(
            "vLLM has another device, and will use it. Set VBP_BACKEND=cpu to serve on the CPU."
        )
    for name, effect in _HARMFUL_VARIABLES.items():
        if name in os.environ:
            report.warnings.append(f"{name} {effect}. Unset it.")


def _examine_patches(report: Report) -> None:
    report.sections["patches"] = listed = {}
    for patch in (patch for each in patch_sets() for patch in each.patches):
        listed[patch.target] = patch.reason
        try:
            with warnings.catch_warnings(action="ignore"):  # of models that will not be served
                patching.check(patch)
        except patching.PatchError as error:
            report.errors.append(str(error))
