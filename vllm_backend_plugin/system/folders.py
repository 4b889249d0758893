"""Writes a folder so that it appears whole or not at all, after a kill or a full disk too."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

T = TypeVar("T")


@contextmanager
def locked(folder: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Keeps other writers away, and tidies up after one that was killed."""
    lock = _beside(folder, "lock")
    while (held := _acquire(lock, on_wait)) is None:
        pass
    try:
        if (replaced := _beside(folder, "replaced")).exists() and not folder.exists():
            replaced.rename(folder)
        _remove_leftovers(folder)
        yield
    finally:
        lock.unlink(missing_ok=True)
        held.close()


def write_whole(folder: Path, fill: Callable[[Path], T], replace: bool = False) -> T:
    """Writes `folder` atomically, under `locked`. Without `replace`, it must be absent or empty."""
    partial = _beside(folder, "partial")
    try:
        partial.mkdir()
        result = fill(partial)
        for path in (*partial.rglob("*"), partial):
            _sync(path)
        if replace and folder.exists():
            folder.rename(_beside(folder, "replaced"))
        partial.rename(folder)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    _sync(folder.parent)
    _remove_leftovers(folder)
    return result


def unfinished(parent: Path) -> list[Path]:
    """Lists the folders in `parent` that are being written, or whose writer was killed."""
    return [parent / partial.stem[1:] for partial in parent.glob(".*.partial")]


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _acquire(lock: Path, on_wait: Callable[[], None]) -> BinaryIO | None:
    """Takes the lock. Returns None if its last holder has removed the file, as each one does."""
    file = lock.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        on_wait()
        fcntl.flock(file, fcntl.LOCK_EX)
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
            return file
    file.close()
    return None


def _beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}")


def _remove_leftovers(folder: Path) -> None:
    for role in ("partial", "replaced"):
        shutil.rmtree(_beside(folder, role), ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
