"""A worker's packed weights in one file, which every process that needs them maps."""

import hashlib
import json
import mmap
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from vllm_backend_ops.formats.weight import Weight
from vllm_backend_ops.registry import active_device

_WEIGHTS, _INDEX = "packed.bin", "index.json"
_ALIGNMENT = 64
_BUFFER_BYTES = 32 << 20  # Linux caches a file in huge pages only if it is written in large pieces


def layout(kind: type[Weight]) -> str:
    """Returns a fingerprint of how this backend and instruction set pack a weight format."""
    packed = kind.pack(kind.sample().to(active_device()))
    return hashlib.sha256(str(packed.shape).encode() + _bytes(packed)).hexdigest()


def write_packed(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    index = {}
    with (folder / _WEIGHTS).open("wb", buffering=_BUFFER_BYTES) as file:
        for name, weight in weights:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            index[name] = file.tell(), weight.shape, str(weight.dtype).removeprefix("torch.")
            file.write(_bytes(weight))
        (folder / _INDEX).write_text(json.dumps({"bytes": file.tell(), "weights": index}))


def map_packed(folder: Path) -> dict[str, Tensor]:
    index = json.loads((folder / _INDEX).read_text())
    with (folder / _WEIGHTS).open("rb") as file:
        pages = mmap.mmap(file.fileno(), index["bytes"], access=mmap.ACCESS_COPY)
    with suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory, weights = torch.frombuffer(pages, dtype=torch.uint8), {}
    memory[:: mmap.PAGESIZE].max()  # so that they count as used when the KV cache is sized
    memory = memory.to(active_device())
    for name, (offset, shape, dtype_name) in index["weights"].items():
        dtype = getattr(torch, dtype_name)
        end = offset + torch.Size(shape).numel() * dtype.itemsize
        weights[name] = memory[offset:end].view(dtype).view(shape)
    return weights


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(torch.uint8).flatten().cpu().numpy().data
