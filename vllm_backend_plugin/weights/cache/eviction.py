"""Keeps the cache within its limit, and drops the entries that no start will ask for again."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from vllm.logger import init_logger

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.system import folders
from vllm_backend_plugin.weights.cache import digests, records
from vllm_backend_plugin.weights.cache.keys import ENTRY_PATTERN
from vllm_backend_plugin.weights.cache.records import Record

logger = init_logger(f"vllm.{__name__}")

LIMIT = "VBP_CACHE_GIB"
_SHARE_OF_DISK = 0.25
_GRACE_SECONDS = 7 * 24 * 3600


def entries_in(root: Path) -> list[Path]:
    return sorted(root.glob(f"{ENTRY_PATTERN}/"))


def limit(root: Path) -> float:
    """Returns the most bytes that the entries in `root` may take, unless they are being served."""
    if not (text := os.environ.get(LIMIT)):
        return _SHARE_OF_DISK * shutil.disk_usage(root).total
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**30
    raise RefusalError(f"{LIMIT} is {text!r}. Set a number of GiB, or unset it.")


def remove(entry: Path) -> bool:
    """Removes an entry, unless it is being served or written. Tells whether it did."""
    try:
        with folders.locked(entry, _refuse_to_wait), records.not_served(entry):
            if entry.exists():
                shutil.rmtree(entry)
    except BlockingIOError:
        return False
    return True


def supersede(root: Path, newest: Record) -> None:
    """Removes the source of `newest` from older entries, which have other contents or code."""
    for entry in entries_in(root):
        record = records.read_record(entry)
        if not record or record.kind != newest.kind:
            continue
        others = [source for source in record.sources if source not in newest.sources]
        is_outdated = (record.contents, record.code) != (newest.contents, newest.code)
        if is_outdated and others != record.sources:
            record.sources = others
            with suppress(OSError):
                records.write_record(entry, record)


def drop_unwanted(root: Path) -> None:
    """Drops the entries that no start will ask for. Packed weights follow their conversion."""
    for entry in sorted(entries_in(root), key=lambda each: not _is_conversion(each)):
        with suppress(FileNotFoundError):  # Another process has removed it.
            if reason := _why_unwanted(entry):
                _drop(entry, reason)


def tidy(root: Path) -> None:
    """Drops what is past the limit, and what killed writers and deleted models have left."""
    for unfinished in folders.unfinished(root):
        with suppress(OSError), folders.locked(unfinished, _refuse_to_wait):
            pass  # Taking the lock clears it away.
    with suppress(FileNotFoundError):  # Another process is removing entries too.
        _keep_to_limit(root)
    digests.forget_missing_files(root)


def _why_unwanted(entry: Path) -> str | None:
    if (record := records.read_record(entry)) is None:
        return "is from an earlier release, or damaged"
    if any(map(os.path.exists, record.sources)):
        return None
    # A missing model may be in another container, and an upgrade may be rolled back.
    is_forgotten = time.time() - records.last_used(entry) > _GRACE_SECONDS
    if record.kind == "converted":  # It is too costly to drop at once, or for a missing model.
        return "is superseded" if is_forgotten and not record.sources else None
    if all(Path(source).is_relative_to(entry.parent.resolve()) for source in record.sources):
        return "is superseded"
    return "has lost its model" if is_forgotten else None


def _keep_to_limit(root: Path) -> None:
    sizes = {entry: folders.size(entry) for entry in entries_in(root)}
    excess = sum(sizes.values()) - limit(root)
    for entry in sorted(sizes, key=_keep_priority):
        if excess > 0 and _drop(entry, f"does not fit in the cache ({LIMIT})"):
            excess -= sizes[entry]


def _is_conversion(entry: Path) -> bool:
    """Tells whether it is a conversion, which takes minutes or hours to remake, and not seconds."""
    record = records.read_record(entry)
    return record is not None and record.kind == "converted"


def _keep_priority(entry: Path) -> tuple[bool, bool, float]:
    record = records.read_record(entry)
    return bool(record and record.sources), _is_conversion(entry), records.last_used(entry)


def _drop(entry: Path, reason: str) -> bool:
    with suppress(OSError):  # It may be another user's.
        if remove(entry):
            logger.info("Removed %s, which %s.", entry, reason)
            return True
    return False


def _refuse_to_wait() -> NoReturn:
    raise BlockingIOError
