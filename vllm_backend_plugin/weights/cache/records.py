"""Each entry's record of where it came from, and the lock that says that it is being served."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from vllm_backend_plugin.weights.cache import roots
from vllm_backend_plugin.weights.cache.checksums import CHECKSUMS, RECORD
from vllm_backend_plugin.weights.cache.keys import Kind

# Each entry's descriptor stays open, and so locked, until this process and its forks have ended.
_served: dict[Path, int] = {}


class Record(msgspec.Struct):
    kind: Kind
    contents: str
    code: str
    sources: list[str]
    """The files that had these contents when they were last served."""


def read_record(entry: Path) -> Record | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((entry / RECORD).read_bytes(), type=Record)
    return None


def write_record(entry: Path, record: Record) -> None:
    roots.replace_file(entry / RECORD, msgspec.json.encode(record).decode(), entry.parent)


def last_used(entry: Path) -> float:
    return entry.stat().st_mtime


def mark_as_served(entry: Path) -> None:
    """Keeps the entry from being removed. Call it before checking that the entry is whole."""
    with suppress(OSError):  # It is missing, which that check finds, or the cache is read-only.
        file = os.open(entry / CHECKSUMS, os.O_RDONLY)
        fcntl.flock(file, fcntl.LOCK_SH)
        if entry in _served:
            os.close(_served[entry])
        _served[entry] = file
        os.utime(entry)


@contextmanager
def not_served(entry: Path) -> Iterator[None]:
    """Locks servers out of the entry. Raises BlockingIOError if it is being served already."""
    if not (entry / CHECKSUMS).exists():
        yield
        return
    with (entry / CHECKSUMS).open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
