"""Wraps each C++ function that has an op's name as a kernel. The C++ checks every argument."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_ops import _native
from vllm_backend_ops.hooks import Kernels
from vllm_backend_ops.op import OPS, Op


@functools.cache
def kernels() -> Kernels:
    native = {name: _kernel(op) for name, op in OPS.items() if hasattr(_native, name)}
    return native | {"pack_int8_weight": pack_int8_weight}


def _kernel(op: Op[Any, Any]) -> Callable[..., Any]:
    """Wraps an op's C++ function, which takes preallocated outputs before the op's arguments."""
    native, allocate = getattr(_native, op.name), op.outputs
    signature = inspect.signature(op.reference)
    defaults = tuple(each.default for each in signature.parameters.values())
    required = defaults.count(signature.empty)

    @functools.wraps(op.reference)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) < required:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        args += defaults[len(args) :]
        out = allocate(*args)
        native(*(out if type(out) is tuple else () if out is None else (out,)), *args)
        return out

    return kernel


def pack_int8_weight(weight: Tensor) -> Tensor:
    """Packs a weight into the active instruction set's panels, after a header with the layout."""
    if weight.dtype != torch.int8 or weight.ndim != 2:
        raise ValueError("weight must have dtype int8 and shape [outputs, inputs]")
    width, step, unsigned = _native.int8_layout()
    outputs, inputs = weight.shape
    padded = functional.pad(weight, (0, -inputs % step, 0, -outputs % width))
    if unsigned:
        padded = padded ^ -128
    panels = padded.reshape(padded.shape[0] // width, width, padded.shape[1] // step, step)
    header = torch.tensor([outputs, inputs, width, step, unsigned, 0, 0, 0])  # one cache line
    return torch.cat([header.view(torch.int8), panels.transpose(1, 2).flatten()])
