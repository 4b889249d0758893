"""The `reference` backend: every op in plain PyTorch. It is for checking, not for serving."""

from vllm_backend_ops.hooks import Device, Kernels, hookimpl
from vllm_backend_ops.op import OPS


@hookimpl
def backend_device() -> Device:
    return Device("PyTorch")


@hookimpl
def backend_ops() -> Kernels:
    return {name: op.reference for name, op in OPS.items()}
