"""Returns free memory from glibc's heap, in which torch keeps all but its largest tensors."""

import ctypes

_WORTH_RELEASING = 32 << 20
_freed = 0


def release_free_memory() -> None:
    """Gives the heap's free holes back to the system, which glibc does only when asked."""
    ctypes.CDLL(None).malloc_trim(0)


def note_freed(size: int) -> None:
    """Releases free memory once enough has come together, since each release walks the heap."""
    global _freed
    if (_freed := _freed + size) >= _WORTH_RELEASING:
        _freed = 0
        release_free_memory()
