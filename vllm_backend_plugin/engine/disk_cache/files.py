"""The entries' files: private, checksummed, never seen half written, and within a size limit."""

import os
import re
import shutil
import tempfile
import time
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, compress
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

_FOLDER = re.compile(r".+-[0-9a-f]{16}")
_FILE = re.compile(r"[0-9a-f]{32}\.\d+\.\d+\.kv(?P<unfinished>\.\w+\.part)?")
_CHECKSUM_BYTES = 32
_SHARE_OF_DISK, _SPARED_BYTES = 0.1, 1 << 30
_ABANDONED_SECONDS, _MARKING_SECONDS = 600, 0.1


class Entry(NamedTuple):
    last_used: float
    size: int
    path: str


def file_name(key: str, group: int, rank: int) -> str:
    return f"{key}.{group}.{rank}.kv"


def exists(file: Path) -> bool:
    # Unlike pathlib's, this takes a folder that cannot be read for an empty one.
    return os.path.isfile(file)  # noqa: PTH113


def write(
    file: Path, parts: Iterable[memoryview], secret: bytes, is_valid: Callable[[], bool]
) -> None:
    """Writes an entry, unless `is_valid` says afterwards that the `parts` may have changed.

    Nothing is flushed to the disk. After a power cut, the checksum tells what was lost.
    """
    file.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.parent.mkdir(mode=0o700, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(".part", f"{file.name}.", file.parent)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            hasher = _hasher(file, secret)
            # Another request may be appending to a block, so the very same bytes are hashed.
            for part in map(bytes, parts):
                hasher.update(part)
                stream.write(part)
            stream.write(hasher.digest(_CHECKSUM_BYTES))
        if is_valid():
            Path(draft).replace(file)
    finally:
        Path(draft).unlink(missing_ok=True)


def read(file: Path, parts: Sequence[memoryview], secret: bytes) -> bool:
    """Fills the `parts` from an entry, and tells whether it was whole. If not, it is removed."""
    with suppress(OSError), file.open("rb") as stream:
        # Another user could have put it there, to change an answer.
        is_own = os.fstat(stream.fileno()).st_uid == os.getuid()
        is_whole = is_own and all(stream.readinto(part) == len(part) for part in parts)
        if is_whole and stream.read(_CHECKSUM_BYTES + 1) == _checksum(file, parts, secret):
            return True
        file.unlink()
    return False


def _hasher(file: Path, secret: bytes) -> blake3:
    return blake3(file.name.encode(), key=secret)


def _checksum(file: Path, parts: Sequence[memoryview], secret: bytes) -> bytes:
    hasher = _hasher(file, secret)
    for part in parts:
        hasher.update(part)
    return hasher.digest(_CHECKSUM_BYTES)


def mark_used(files: Sequence[Path]) -> None:
    """Marks a prefix's entries, which are in order. Its end will be dropped before its start."""
    now = time.time_ns()
    for index, file in enumerate(files):
        with suppress(OSError):
            os.utime(file, ns=(now, now - 1000 * index))


def engine_folders(root: Path) -> list[Path]:
    return sorted(each for each in root.glob("*/") if _FOLDER.fullmatch(each.name))


def entries(folder: Path) -> Iterator[Entry]:
    """Yields an engine's entries, and no other file. One that a kill cut short is the oldest."""
    with suppress(OSError), os.scandir(folder) as found:
        for each in found:
            with suppress(OSError):  # Another server has removed it.
                if match := _FILE.fullmatch(each.name):
                    status = each.stat()
                    is_old = time.time() - status.st_mtime > _ABANDONED_SECONDS
                    used = 0 if match["unfinished"] and is_old else status.st_mtime
                    yield Entry(used, status.st_size, each.path)


def last_used(folders: Iterable[Path], rank: int) -> list[Entry]:
    """Returns a worker's entries of the prefix that was used last, which were marked together."""
    found = [x for each in folders for x in entries(each) if x.path.endswith(f".{rank}.kv")]
    latest = max((each.last_used for each in found), default=0)
    return [each for each in found if each.last_used > latest - _MARKING_SECONDS]


def read_ahead(entry: Entry) -> None:
    with suppress(OSError), Path(entry.path).open("rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


class Room:
    """Keeps a folder within its limit, by dropping what was used least recently."""

    def __init__(self, root: Path, limit: float | None) -> None:
        """Without a `limit` in bytes, it takes a share of the disk, but never the last of it."""
        self._root, self._limit, self._allowance = root, limit, 0.0

    def make(self, sizes: Sequence[int], missing: Sequence[bool]) -> int:
        """Makes room for those of a prefix's entries that are missing. Returns how many fit in all.

        The entries are in order. Only the first ones are kept if all would pass the limit, since
        the later ones are of no use without them.
        """
        if (size := sum(compress(sizes, missing))) <= self._allowance:
            self._allowance -= size
            return len(sizes)
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = sorted(entry for each in engine_folders(self._root) for entry in entries(each))
        used, disk = sum(entry.size for entry in found), shutil.disk_usage(self._root)
        limit = self._limit or min(_SHARE_OF_DISK * disk.total, used + disk.free - _SPARED_BYTES)
        # Listing takes a while, so it makes some more room. Other writers do the same.
        self._allowance = max(limit, 0) / 50
        ends = list(accumulate(size + _CHECKSUM_BYTES for size in sizes))
        count = bisect(ends, limit - self._allowance)
        wanted = sum(compress(sizes[:count], missing)) + self._allowance
        for entry in found:
            if entry.last_used and used + wanted <= limit:
                break
            Path(entry.path).unlink(missing_ok=True)
            used -= entry.size
        return count
