"""The digests of whole files, which are remembered for as long as a file is unchanged.

Any write changes a file's ctime, which no program can set back, and a new file has a new inode.
The exception is tmpfs, which misses writes through a mapping. Its files are read every time.
"""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from blake3 import blake3

from vllm_backend_plugin.weights.cache import roots

_FOLDER = ".digests"
_SECOND = 10**9
# How long a file system's clock may stand still: the kernel's tick, or FAT's two seconds.
_FINE_TICK, _COARSE_TICK = _SECOND // 50, 2 * _SECOND


def file_digest(file: Path) -> str:
    """Returns the file's digest, reading it only if it is new to the cache or has changed."""
    if digest := remembered_digest(file):
        return digest
    status = file.stat()
    _wait_for_next_tick(status)
    with file.open("rb", buffering=0) as contents:
        hasher: Any = blake3  # on one thread, since a forked worker would wait for a lost pool
        digest = str(hashlib.file_digest(contents, hasher).hexdigest())
    with suppress(OSError, roots.UnwritableError):
        root, _ = roots.writable_root()
        (root / _FOLDER).mkdir(mode=0o700, exist_ok=True)
        note = {"file": str(file.resolve()), "stamp": _stamp(status), "digest": digest}
        roots.replace_file(_note_path(root, file), json.dumps(note), root)
    return digest


def remembered_digest(file: Path) -> str | None:
    for root in () if _is_in_memory(file) else roots.readable_roots():
        with suppress(OSError, ValueError, LookupError):
            note = json.loads(_note_path(root, file).read_bytes())
            if note["stamp"] == _stamp(file.stat()):
                return str(note["digest"])
    return None


def forget_missing_files(root: Path) -> None:
    for note in (root / _FOLDER).glob("*"):
        with suppress(OSError, ValueError, LookupError):
            if not Path(json.loads(note.read_bytes())["file"]).exists():
                note.unlink()


def _is_in_memory(file: Path) -> bool:
    device = file.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return any(line.split()[2] == number.encode() and b" - tmpfs " in line for line in mounts)


def _note_path(root: Path, file: Path) -> Path:
    return root / _FOLDER / blake3(os.fsencode(file.resolve())).hexdigest(16)


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size]


def _wait_for_next_tick(status: os.stat_result) -> None:
    """Waits out the file clock's tick, within which a second write would leave the same ctime."""
    tick = _FINE_TICK if status.st_ctime_ns % _SECOND else _COARSE_TICK
    time.sleep(min(max(status.st_ctime_ns + tick - time.time_ns(), 0), tick) / _SECOND)
