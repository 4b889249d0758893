"""Memory in huge pages, which long streams of weights and keys read faster."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20


def untouched_memory(size: int) -> Tensor:
    """Returns int8 zeros, which take memory only as they are written."""
    pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -torch.frombuffer(pages, dtype=torch.int8).data_ptr() % HUGE_PAGE
    with suppress(OSError):  # A kernel may have no huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE, start, size)
    return torch.frombuffer(pages, dtype=torch.int8, offset=start, count=size)
