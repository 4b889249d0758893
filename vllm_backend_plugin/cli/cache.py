"""List or clear the weights that `vllm serve` has converted and packed."""

import argparse
import time
from pathlib import Path

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.system import folders
from vllm_backend_plugin.system.sizes import in_mib


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "clear"])
    parser.add_argument("prefix", nargs="?", default="", help="only entries whose names begin so")


def run(args: argparse.Namespace) -> None:
    from vllm_backend_plugin.weights import cache
    from vllm_backend_plugin.weights.cache import roots

    clears, total = args.action == "clear", 0
    for entry in cache.entries():
        if entry.name.startswith(args.prefix):
            size = folders.size(entry)
            _describe(entry, size)
            total += size if not clears or _remove(entry) else 0
    for root in roots.readable_roots() if clears else ():
        for entry in folders.unfinished(root):
            if entry.name.startswith(args.prefix):
                _remove(entry)
    print(f"{in_mib(total):>14}  {'removed' if clears else 'in the cache'}")


def _describe(entry: Path, size: int) -> None:
    from vllm_backend_plugin.weights.cache import records

    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(records.last_used(entry)))
    print(f"{in_mib(size):>14}  {used}  {entry}")
    record = records.read_record(entry)
    for source in record.sources if record else ():
        print(f"{'':>34}from {source}{'' if Path(source).exists() else ' (gone)'}")


def _remove(entry: Path) -> bool:
    from vllm_backend_plugin.weights.cache import eviction

    try:
        if not (removed := eviction.remove(entry)):
            print(f"Kept {entry}, which is being served or made.")
    except OSError as error:
        raise RefusalError(
            f"Cannot remove {entry}: {error.strerror}. Run this as its owner, where it is writable."
        ) from None
    return removed
