"""Keeps converted and packed weights between starts. An entry appears whole or not at all."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from vllm import envs
from vllm.logger import init_logger

logger = init_logger(f"vllm.{__name__}")

_SAMPLES, _SAMPLE_BYTES = 64, 4096


class UnwritableError(RuntimeError):
    def __init__(self, entry: Path, cause: OSError) -> None:
        super().__init__(
            f"Cannot keep the quantized model in {entry.parent}: {cause}. "
            "Set VLLM_CACHE_ROOT to a folder that you can write to."
        )


def entry_path(model: str, files: Sequence[Path], settings: Any) -> Path:
    """Changes with `settings` and with the `files`."""
    key = json.dumps([sorted(map(_stamp, files)), settings], sort_keys=True)
    name = f"{Path(model).name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    return Path(envs.VLLM_CACHE_ROOT, "smoothquant", name)


def _stamp(path: Path) -> tuple[str, int, int, str]:
    """Images often give all files one time, so samples of the contents count too."""
    status, samples = path.stat(), hashlib.sha256()
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(status.st_size * index // _SAMPLES)
            samples.update(file.read(_SAMPLE_BYTES))
    return str(path.resolve()), status.st_size, status.st_mtime_ns, samples.hexdigest()


def fill_once(entry: Path, fill: Callable[[Path], None]) -> None:
    """Has `fill` write the entry's files, unless it exists or another process gets there first."""
    if entry.is_dir():
        return
    lock = FileLock(f"{entry}.lock")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        logger.info("Waiting for another process to finish %s.", entry)
        lock.acquire()
    except OSError as error:
        raise UnwritableError(entry, error) from error

    partial = Path(f"{entry}.partial")
    try:
        if not entry.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            fill(partial)
            for file in partial.iterdir():
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            partial.rename(entry)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise UnwritableError(entry, error) from error
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()
