"""The folders that hold the cache: the usual one, and a spare for when that is read-only."""

import os
import shutil
import tempfile
from pathlib import Path

from vllm import envs

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.system.sizes import in_mib

_KEPT_FREE = 2 << 30


class UnwritableError(RefusalError):
    def __init__(self, root: Path, cause: OSError) -> None:
        super().__init__(
            f"Cannot keep the quantized model in {root}: {cause}. "
            "Set VLLM_CACHE_ROOT to a folder that you can write to, with room for the model."
        )


def readable_roots() -> list[Path]:
    try:
        return [_usual_root(), *filter(_is_private, [_spare_root()])]
    except OSError:
        return [_usual_root()]


def writable_root() -> tuple[Path, UnwritableError | None]:
    """Returns a root and, if that is the spare one, what is wrong with the usual one."""
    root = _usual_root()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
        return root, None
    except OSError as error:
        fault = UnwritableError(root, error)
    try:
        _spare_root().mkdir(mode=0o700, exist_ok=True)
    except OSError:
        raise fault from None
    if not _is_private(_spare_root()):
        raise fault
    return _spare_root(), fault


def require_room(root: Path, size: int) -> None:
    """Other programs need the disk too, so as much again must stay free, up to a limit."""
    if size + min(size, _KEPT_FREE) > (free := shutil.disk_usage(root).free):
        raise UnwritableError(root, OSError(f"it takes {in_mib(size)}, of {in_mib(free)} free"))


def replace_file(file: Path, text: str, root: Path) -> None:
    """Writes a small private file, so that a reader sees either the old one or the new one."""
    with tempfile.TemporaryDirectory(prefix=".", dir=root) as scratch:
        (draft := Path(scratch, file.name)).touch(mode=0o600)
        draft.write_text(text)
        draft.replace(file)


def _usual_root() -> Path:
    return Path(envs.VLLM_CACHE_ROOT, "smoothquant")


def _spare_root() -> Path:
    return Path(tempfile.gettempdir(), f"vllm-backend-{os.getuid()}")


def _is_private(folder: Path) -> bool:
    """Tells whether the folder is this user's alone. Anyone can create one in the temp folder."""
    status = folder.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o077
