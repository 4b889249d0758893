"""Checksums of a cache entry, with its int8 tensors apart so that a start can leave them unread."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from blake3 import blake3

from vllm_backend_plugin.weights.sources.files import read_headers

CHECKSUMS = "checksums.json"
RECORD = "record.json"  # It changes as the entry is used, so it has no checksum.
_CHUNK_BYTES = 8 << 20


def is_int8_weight(name: str, dtype: str) -> bool:
    """Tells whether a tensor is one that gets packed. `dtype` is in safetensors' words."""
    return name.endswith(("weight", "weight_packed")) and dtype.startswith(("I", "U"))


def write_checksums(entry: Path) -> None:
    sums = {"int8": _checksums(entry, of_int8=True), "rest": _checksums(entry, of_int8=False)}
    (entry / CHECKSUMS).write_text(json.dumps(sums))


def matches_checksums(entry: Path, of_int8: bool) -> bool:
    """Verifies either the int8 tensors of the entry's safetensors files, or everything else."""
    try:
        stored = json.loads((entry / CHECKSUMS).read_text())
        return stored["int8" if of_int8 else "rest"] == _checksums(entry, of_int8)
    except (OSError, ValueError, KeyError):
        return False


def _checksums(entry: Path, of_int8: bool) -> dict[str, Any]:
    own = entry / CHECKSUMS, entry / RECORD
    files = (file for file in entry.rglob("*") if file.is_file() and file not in own)
    return {str(file.relative_to(entry)): _checksum(file, _spans(file, of_int8)) for file in files}


def _spans(file: Path, of_int8: bool) -> Iterable[tuple[int, int]]:
    size, edges = file.stat().st_size, []
    if file.suffix == ".safetensors":
        headers = read_headers(file)
        # Offsets count from the end of the header, and the last tensor ends the file.
        start = size - max((each["data_offsets"][1] for each in headers.values()), default=0)
        int8 = (each for name, each in headers.items() if is_int8_weight(name, each["dtype"]))
        edges = sorted(start + offset for each in int8 for offset in each["data_offsets"])
    edges = edges if of_int8 else [0, *edges, size]
    return zip(edges[::2], edges[1::2], strict=True)


def _checksum(path: Path, spans: Iterable[tuple[int, int]]) -> str:
    digest = blake3()  # on one thread, since a forked worker would wait for its parent's pool
    with path.open("rb", buffering=0) as file:
        for begin, end in spans:
            file.seek(begin)
            for offset in range(begin, end, _CHUNK_BYTES):
                digest.update(file.read(min(_CHUNK_BYTES, end - offset)))
    return digest.hexdigest()
