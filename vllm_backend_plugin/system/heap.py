"""Tunes glibc's heap, in which torch keeps all but its largest tensors."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_WORTH_RELEASING = 32 << 20
_freed = 0

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0}
# Once set, glibc's thresholds no longer adapt. These are where large tensors take them.
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}


def release_free_memory() -> None:
    """Gives the heap's free holes back to the system, which glibc does only when asked."""
    ctypes.CDLL(None).malloc_trim(0)


def note_freed(size: int) -> None:
    """Releases free memory once enough has come together, since each release walks the heap."""
    global _freed
    if (_freed := _freed + size) >= _WORTH_RELEASING:
        _freed = 0
        release_free_memory()


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keeps freed memory until the end. Otherwise each large tensor is mapped and zeroed anew."""
    _set_options(_KEEPING)
    try:
        yield
    finally:
        _set_options(_USUAL)
        release_free_memory()


def _set_options(options: dict[int, int]) -> None:
    for option, value in options.items():
        ctypes.CDLL(None).mallopt(option, value)
