"""Makes the chip a torch device, with the habits of a GPU."""

import os
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from simulated_chip import core, memory

aten = torch.ops.aten

_COUNT = int(os.environ.get("SIM_DEVICES", 2))
_VIEWS = "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"
_POINTERS = "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"
_INDEXING = aten.index, aten.index_put_, aten._index_put_impl_
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@cache
def register() -> str:
    """Returns the device's type. Each process sees the chip that it has chosen as the first."""
    module = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        current_device=lambda: 0,
        set_device=lambda index: None,
        device_count=lambda: _COUNT,
        mem_get_info=lambda index: (memory.free_bytes(), memory.TOTAL_BYTES),
    )
    _setup_privateuseone_for_python_backend(memory.TYPE, module)
    # This would crash, since a device that is written in Python has no pinned memory.
    torch.accelerator.empty_host_cache = lambda: None
    module.libraries = ours, others = [torch.library.Library(x, "IMPL") for x in ("aten", "_")]
    kernels: dict[str, Any] = {name: partial(_on_addresses, name) for name in _VIEWS + _POINTERS}
    kernels |= {"empty.memory_format": _empty, "empty_strided": _empty_strided}
    kernels |= {"_copy_from": _copy, "resize_": _resize}
    kernels["convolution_overrideable"] = partial(core.run, aten.convolution)
    for name, kernel in kernels.items():
        ours.impl(name, kernel, "PrivateUse1")
    others.fallback(_compute, "PrivateUse1")
    return memory.TYPE


def _on_addresses(name: str, *args: Any) -> Tensor:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default").redispatch(memory.HOST_KEYS, *args)


def _empty(size: list[int], dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    layout = options.get("memory_format")
    return memory.adopt(torch.empty(size, dtype=dtype, device="cpu", memory_format=layout))


def _empty_strided(size: Any, stride: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return memory.adopt(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _resize(tensor: Tensor, size: list[int], **_: Any) -> Tensor:
    return memory.point(tensor, memory.hidden(tensor).clone().resize_(size))


def _copy(source: Tensor, destination: Tensor, non_blocking: bool = False) -> Tensor:
    if destination.is_cpu:
        core.cross("a copy to the host", "downloads", "waits")
        return destination.copy_(memory.hidden(source))
    if source.is_cpu:
        core.cross("a copy from the host", "uploads", *([] if non_blocking else ["waits"]))
        memory.hidden(destination).copy_(source)
        return destination
    return core.run(Tensor.copy_, destination, source)


def _as_tensor(value: Any) -> Tensor:
    dtype = torch.float64 if isinstance(value, float) else None
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=dtype, device="cpu")


def _compute(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs any other op with the host's kernel."""
    pairs = zip(args, op._schema.arguments, strict=False)  # Numbers have lost their wrappers.
    args = tuple(_as_tensor(x) if isinstance(own.type, torch.TensorType) else x for x, own in pairs)
    if op.overloadpacket in _INDEXING:  # Indices may be the host's, and masks must be counted.
        indices = [x if x is None or not x.is_cpu else x.to(memory.TYPE) for x in args[1]]
        if any(x is not None and x.dtype == torch.bool for x in indices):
            core.cross(str(op), "downloads", "waits")
        args = args[0], indices, *args[2:]
    elif _READS_VALUES.intersection(op.tags):
        core.cross(str(op), "downloads", "waits")
    return core.run(op, *args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
