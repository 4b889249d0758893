"""Memory in huge pages, which long streams of weights and keys read faster."""

import ctypes
import mmap
from contextlib import suppress

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
_POPULATE_WRITE = 23


def untouched_memory(size: int) -> Tensor:
    """Returns int8 zeros, which take memory only as they are written."""
    pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -torch.frombuffer(pages, dtype=torch.int8).data_ptr() % HUGE_PAGE
    with suppress(OSError):  # A kernel may have no huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE, start, size)
    return torch.frombuffer(pages, dtype=torch.int8, offset=start, count=size)


def fault_in(tensor: Tensor) -> None:
    """Gives a tensor its memory now, and changes none of it. Linux before 5.14 does nothing."""
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    end = tensor[(-1,) * tensor.ndim].data_ptr() + tensor.element_size()
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _POPULATE_WRITE)
