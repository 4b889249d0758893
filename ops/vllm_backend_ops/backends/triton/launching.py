"""What the launchers share. Kernels follow pointers blindly, so shapes are checked first."""

from typing import Any

from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    if all(grid):
        kernel[grid](**arguments)


def require(name: str, tensor: Tensor | None, *shape: int | None) -> None:
    """None stands for any size."""
    if tensor is None:
        return
    sizes = zip(shape, tensor.shape, strict=False)
    if tensor.ndim != len(shape) or any(wanted not in (None, size) for wanted, size in sizes):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}")
    if tensor.numel() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
        raise ValueError(f"{name} must have stride 1 in its last dimension; call .contiguous()")


def row_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.stride(0)
