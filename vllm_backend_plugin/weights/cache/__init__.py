"""Keeps converted and packed weights between starts, and makes a damaged entry again."""

import errno
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from vllm.logger import init_logger

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.system import folders
from vllm_backend_plugin.weights.cache import eviction, keys, records, roots
from vllm_backend_plugin.weights.cache.checksums import matches_checksums, write_checksums
from vllm_backend_plugin.weights.cache.keys import Key
from vllm_backend_plugin.weights.cache.records import Record
from vllm_backend_plugin.weights.cache.roots import UnwritableError

__all__ = ["Key", "UnwritableError", "entries", "is_known", "provide", "require_whole_int8"]

logger = init_logger(f"vllm.{__name__}")

Fill = Callable[[Path], None]


def is_known(key: Key) -> bool:
    """Tells whether the entry exists. A new model is hashed only if an entry has its name."""
    if key.needs_reading() and all(e.name.rpartition("-")[0] != key.stem for e in entries()):
        return False
    return bool(_candidates(key))


def provide(key: Key, fill: Fill, check_int8: bool = True) -> Path:
    """Returns the entry's folder. If there is none, and no other process makes it, `fill` does.

    The entry then counts as being served until this process ends. Without `check_int8`, whoever
    reads its int8 tensors must call `require_whole_int8` first.
    """
    source = key.source.parent.resolve() / key.source.name  # The hub's own links have no names.
    record = Record(key.kind, key.contents, keys.code_version(), [str(source)])
    for entry in (candidates := _candidates(key)):
        if _claim_if_intact(entry, check_int8):
            _add_source(entry, record)
            eviction.drop_unwanted(entry.parent)
            return entry
    root, fault = roots.writable_root()
    if fault:
        logger.warning("%s Until then, it goes in %s.", fault, root)
    entry = next((each for each in candidates if each.parent == root), root / key.entry_name())
    eviction.limit(root)  # A wrong setting is refused before the work.
    try:
        with folders.locked(entry, partial(logger.info, "Waiting for %s to be made.", entry)):
            if not _claim_if_intact(entry, check_int8):
                _make(entry, key, record, fill)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UnwritableError(root, error) from error
        raise
    eviction.tidy(root)
    return entry


def require_whole_int8(entry: Path) -> None:
    if not matches_checksums(entry, of_int8=True):
        with suppress(OSError), folders.locked(entry, lambda: None):  # It may be read-only.
            shutil.rmtree(entry)
        remedy = "Delete it, and start" if entry.exists() else "It has been removed. Start"
        raise RefusalError(f"{entry} is damaged. {remedy} again, which quantizes the model anew.")


def entries() -> list[Path]:
    # The spare ones first, since a read-only home stops whoever is removing them.
    return [entry for root in roots.readable_roots()[::-1] for entry in eviction.entries_in(root)]


def _candidates(key: Key) -> list[Path]:
    pattern = f"[!.]*-{key.digest()}/"
    return [entry for root in roots.readable_roots() for entry in sorted(root.glob(pattern))]


def _claim_if_intact(entry: Path, check_int8: bool) -> bool:
    """Marks the entry as served, and tells whether it is whole."""
    records.mark_as_served(entry)
    return matches_checksums(entry, of_int8=False) and (
        not check_int8 or matches_checksums(entry, of_int8=True)
    )


def _add_source(entry: Path, record: Record) -> None:
    """Notes that one more file has this entry's contents, as a copy or a moved one does."""
    known = earlier.sources if (earlier := records.read_record(entry)) else []
    if record.sources[0] not in known:
        with suppress(OSError):  # a read-only cache
            sources = [*filter(os.path.exists, known), *record.sources]
            records.write_record(entry, Record(record.kind, record.contents, record.code, sources))
            eviction.supersede(entry.parent, record)


def _make(entry: Path, key: Key, record: Record, fill: Fill) -> None:
    if entry.exists() and not os.access(entry, os.R_OK | os.W_OK):
        raise UnwritableError(entry.parent, PermissionError(f"{entry.name} is another user's"))
    if entry.exists():
        logger.warning("%s is damaged, and will be made again.", entry)
        shutil.rmtree(entry)
    eviction.supersede(entry.parent, record)
    eviction.drop_unwanted(entry.parent)  # It comes first, to make room.

    def fill_privately(folder: Path) -> None:
        folder.chmod(0o700)
        fill(folder)
        if key.read_contents() != record.contents:
            raise RefusalError(f"{key.source} changed while it was being read. Start again.")
        write_checksums(folder)
        records.write_record(folder, record)
        for path in folder.rglob("*"):
            path.chmod(0o700 if path.is_dir() else 0o600)

    folders.write_whole(entry, fill_privately)
    records.mark_as_served(entry)
