"""The `cpu` backend: C++ kernels, for the best instruction set that the machine has."""

import os

from vllm_backend_ops import _native
from vllm_backend_ops.backends.cpu.amx import AMX, checked_amx
from vllm_backend_ops.backends.cpu.graphs import Recorder
from vllm_backend_ops.backends.cpu.kernels import kernels
from vllm_backend_ops.hooks import Device, Kernels, hookimpl

ISA_VARIABLE = "VBP_ISA"


def _isa() -> str:
    name = os.environ.get(ISA_VARIABLE, "").strip().lower() or _native.supported_isas()[0]
    return checked_amx() if name == AMX and name in _native.supported_isas() else name


@hookimpl
def backend_unavailable_reason() -> str | None:
    try:
        _native.use_isa(_isa())
    except ValueError as cause:
        return (
            f"{ISA_VARIABLE} is {_isa()!r}, and {cause}. Unset it, or set it to one of "
            f"{', '.join(_native.supported_isas())}."
        )
    return None


@hookimpl
def backend_device() -> Device:
    return Device(_isa(), batch_invariant=True)


@hookimpl
def backend_ops() -> Kernels:
    _native.use_isa(_isa())
    return kernels()


@hookimpl
def backend_recorder() -> Recorder:
    return Recorder()
