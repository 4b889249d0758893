"""Writes tensors as sharded safetensors, holding one shard in memory at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.system.own_files import INDEX

SHARD_BYTES = 256 << 20


def write_shards(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, metadata: dict[str, Any] | None = None
) -> None:
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(_shards(tensors), start=1):
        file_name = f"model-{number:05}.safetensors"
        try:
            save_file(shard, folder / file_name, metadata={"format": "pt"})
        except SafetensorError as error:
            raise RefusalError(
                f"Cannot write in {folder.parent}: {error}. Is its disk full?"
            ) from None
        (folder / file_name).chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        weight_map |= dict.fromkeys(shard, file_name)
        shard.clear()
    index = {"metadata": metadata or {}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.contiguous()
        size += tensor.nbytes
    yield shard
