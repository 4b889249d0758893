"""Keeps converted and packed weights between starts, and makes a damaged entry again."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from blake3 import blake3
from vllm import envs
from vllm.logger import init_logger

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.quantization.loading.checksums import matches_checksums, write_checksums
from vllm_backend_plugin.system import folders

logger = init_logger(f"vllm.{__name__}")

_SAMPLES, _SAMPLE_BYTES = 64, 4096


class UnwritableError(RefusalError):
    def __init__(self, root: Path, cause: OSError) -> None:
        super().__init__(
            f"Cannot keep the quantized model in {root}: {cause}. "
            "Set VLLM_CACHE_ROOT to a folder that you can write to, with room for the model."
        )


def entry_name(model: str, files: Sequence[Path], settings: Any) -> str:
    """Changes with `settings` and with the `files`."""
    key = json.dumps([sorted(map(_stamp, files)), settings], sort_keys=True)
    return f"{Path(model).name.lstrip('.') or 'model'}-{blake3(key.encode()).hexdigest(8)}"


def exists(name: str) -> bool:
    return any((root / name).is_dir() for root in _roots())


def provide(name: str, fill: Callable[[Path], None], check_int8: bool = True) -> Path:
    """Has `fill` write the entry's files, unless it exists or another process gets there first.

    Without `check_int8`, whoever reads its int8 tensors must call `require_whole_int8` first.
    """
    for root in _roots():
        if _is_whole(root / name, check_int8):
            return root / name
    entry = _writable_root() / name
    try:
        with folders.locked(entry, partial(logger.info, "Waiting for %s to be made.", entry)):
            if not _is_whole(entry, check_int8):
                if entry.exists():
                    logger.warning("%s is damaged, and will be made again.", entry)
                    shutil.rmtree(entry)
                folders.write_whole(entry, partial(_fill_and_sum, fill))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UnwritableError(entry.parent, error) from error
        raise
    return entry


def require_whole_int8(entry: Path) -> None:
    if not matches_checksums(entry, of_int8=True):
        with suppress(OSError):  # a read-only cache
            remove(entry, lambda: None)
        remedy = "Delete it, and start" if entry.exists() else "It has been removed. Start"
        raise RefusalError(f"{entry} is damaged. {remedy} again, which quantizes the model anew.")


def entries() -> list[Path]:
    # The spare ones first, since a read-only home stops whoever is removing them.
    return [entry for root in _roots()[::-1] for entry in sorted(root.glob("[!.]*/"))]


def remove(entry: Path, on_wait: Callable[[], None]) -> None:
    """Removes an entry. A server that has loaded it runs on."""
    with folders.locked(entry, on_wait):
        if entry.exists():
            shutil.rmtree(entry)


def unfinished() -> list[Path]:
    return [entry for root in _roots() for entry in folders.unfinished(root)]


def _usual_root() -> Path:
    return Path(envs.VLLM_CACHE_ROOT, "smoothquant")


def _spare_root() -> Path:
    return Path(tempfile.gettempdir(), f"vllm-backend-{os.getuid()}")


def _is_private(folder: Path) -> bool:
    """Anyone may have made a folder of that name among the temporary ones."""
    status = folder.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def _roots() -> list[Path]:
    try:
        return [_usual_root(), *filter(_is_private, [_spare_root()])]
    except OSError:
        return [_usual_root()]


def _writable_root() -> Path:
    root = _usual_root()
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
        return root
    except OSError as error:
        fault = UnwritableError(root, error)
    try:
        _spare_root().mkdir(mode=0o700, exist_ok=True)
    except OSError:
        raise fault from None
    if not _is_private(_spare_root()):
        raise fault
    logger.warning("%s Until then, it goes in %s.", fault, _spare_root())
    return _spare_root()


def _stamp(path: Path) -> tuple[str, int, int, str]:
    """Images often give all files one time, so samples of the contents count too."""
    status, samples = path.stat(), blake3()
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # or Linux would read ahead
        for index in range(_SAMPLES):
            file.seek(status.st_size * index // _SAMPLES)
            samples.update(file.read(_SAMPLE_BYTES))
    return str(path.resolve()), status.st_size, status.st_mtime_ns, samples.hexdigest()


def _fill_and_sum(fill: Callable[[Path], None], folder: Path) -> None:
    fill(folder)
    write_checksums(folder)


def _is_whole(entry: Path, check_int8: bool) -> bool:
    return matches_checksums(entry, of_int8=False) and (
        not check_int8 or matches_checksums(entry, of_int8=True)
    )
