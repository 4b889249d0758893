"""What the launchers share. Kernels follow pointers blindly, so shapes are checked first."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import driver


class Chip(NamedTuple):
    processors: int
    shared_bytes: int
    """The most shared memory that one program may have."""
    runs_ptx: bool = False
    """Whether kernels may use NVIDIA's own instructions."""


@cache
def chip(device: torch.device) -> Chip:
    """Asks Triton's driver. The interpreter, and a port that does not say, count as an H100."""
    known = {} if device.type == "cpu" else driver.active.utils.get_device_properties(device.index)
    sizes = known.get("multiprocessor_count", 132), known.get("max_shared_mem", 227 * 1024)
    return Chip(*sizes, runs_ptx=device.type == "cuda" and not torch.version.hip)


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    if all(grid):
        kernel[grid](**arguments)


def require(name: str, tensor: Tensor | None, *shape: int | None) -> None:
    """Checks a tensor's shape, in which None stands for any size, and its last stride."""
    if tensor is None:
        return
    sizes = tensor.shape
    if sizes != shape and not _matches(sizes, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(sizes)}")
    if tensor.stride()[-1] != 1 and sizes[-1] > 1 and tensor.numel():
        raise ValueError(f"{name} must have stride 1 in its last dimension; call .contiguous()")


def require_dtype(dtype: torch.dtype, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype != dtype:
            raise ValueError(f"{name} must have dtype {dtype}, not {tensor.dtype}")


def _matches(sizes: tuple[int, ...], shape: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, sizes, strict=False)
    return len(sizes) == len(shape) and all(wanted in (None, size) for wanted, size in pairs)


def row_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.stride(0)


# Triton's own forms of these two take microseconds on the host, at every launch.
def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
