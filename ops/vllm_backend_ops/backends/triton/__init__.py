"""The `triton` backend, for GPUs and other chips with a Triton port."""

import os
from importlib import import_module
from importlib.util import find_spec

import torch

from vllm_backend_ops.hooks import Device, Kernels, Recorder, hookimpl
from vllm_backend_ops.op import OPS

# A function in one of these modules that has an op's name is that op's kernel.
_LAUNCHERS = (
    "attention", "cache", "elementwise", "embedding", "experts", "linear", "recurrent", "routing",
    "rows", "sampling",
)  # fmt: skip


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@hookimpl
def backend_unavailable_reason() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed. Install it, or its port for your chip."
    if not (_interpreted() or torch.accelerator.is_available()):
        return "torch finds no accelerator. To check the kernels on a CPU, set TRITON_INTERPRET=1."
    return None


@hookimpl
def backend_device() -> Device:
    accelerator = None if _interpreted() else torch.accelerator.current_accelerator()
    if accelerator is None:
        return Device("Triton's interpreter")
    return Device(f"Triton on {accelerator.type}", accelerator.type)


@hookimpl
def backend_ops() -> Kernels:
    modules = [import_module(f"{__name__}.{name}") for name in _LAUNCHERS]
    return {name: getattr(module, name) for module in modules for name in OPS.keys() & vars(module)}


@hookimpl
def backend_recorder() -> Recorder | None:
    if backend_device().type != "cuda":
        return None
    from vllm_backend_ops.backends.triton import graphs

    return graphs.Recorder(graphs.CudaCapture())
