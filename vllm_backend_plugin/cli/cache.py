"""List or clear the weights that `vllm serve` has converted and packed, or its prefixes."""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.system import folders
from vllm_backend_plugin.system.sizes import in_mib


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "clear"])
    parser.add_argument("prefix", nargs="?", default="", help="only entries whose names begin so")
    parser.add_argument(
        "--prefix-cache-dir",
        type=Path,
        metavar="FOLDER",
        help="list or clear the prefix cache in this folder, and not the weights",
    )


def run(args: argparse.Namespace) -> None:
    clears = args.action == "clear"
    total = (_prefixes if args.prefix_cache_dir else _weights)(args, clears)
    print(f"{in_mib(total):>14}  {'removed' if clears else 'in the cache'}")


def _prefixes(args: argparse.Namespace, clears: bool) -> int:
    from vllm_backend_plugin.engine.disk_cache import files

    if not (root := args.prefix_cache_dir.expanduser()).is_dir():
        raise RefusalError(f"{root} is no folder. Name the server's prefix_cache_dir.")
    total = 0
    for folder in files.engine_folders(root):
        if folder.name.startswith(args.prefix) and (entries := list(files.entries(folder))):
            total += (size := sum(each.size for each in entries))
            _print_entry(folder, size, max(each.last_used for each in entries))
            with _refusing_failure(folder):
                for entry in entries if clears else ():
                    Path(entry.path).unlink(missing_ok=True)
    return total


def _weights(args: argparse.Namespace, clears: bool) -> int:
    from vllm_backend_plugin.weights import cache
    from vllm_backend_plugin.weights.cache import roots

    total = 0
    for entry in cache.entries():
        if entry.name.startswith(args.prefix):
            size = folders.size(entry)
            _describe(entry, size)
            total += size if not clears or _remove(entry) else 0
    for root in roots.readable_roots() if clears else ():
        for entry in folders.unfinished(root):
            if entry.name.startswith(args.prefix):
                _remove(entry)
    return total


def _print_entry(entry: Path, size: int, last_used: float) -> None:
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(last_used))
    print(f"{in_mib(size):>14}  {used}  {entry}")


def _describe(entry: Path, size: int) -> None:
    from vllm_backend_plugin.weights.cache import records

    _print_entry(entry, size, records.last_used(entry))
    record = records.read_record(entry)
    for source in record.sources if record else ():
        print(f"{'':>34}from {source}{'' if Path(source).exists() else ' (gone)'}")


def _remove(entry: Path) -> bool:
    from vllm_backend_plugin.weights.cache import eviction

    with _refusing_failure(entry):
        if not (removed := eviction.remove(entry)):
            print(f"Kept {entry}, which is being served or made.")
    return removed


@contextmanager
def _refusing_failure(entry: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefusalError(
            f"Cannot remove {entry}: {error.strerror}. Run this as its owner, where it is writable."
        ) from None
