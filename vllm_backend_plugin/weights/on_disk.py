"""Keeps tensors in files with no name, whose pages Linux may drop and read again as it needs.

That is how a conversion takes a model which is larger than memory.
"""

import mmap
import os
from pathlib import Path
from tempfile import TemporaryFile

import torch
from torch import Tensor, nn

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.system.sizes import in_mib

_ALIGNMENT = 64
_CHUNK_BYTES = 256 << 20


class DiskMemory:
    """Hands out tensors from mapped files in a folder. The files go with the last tensor."""

    def __init__(self, folder: Path, chunk_bytes: int = _CHUNK_BYTES) -> None:
        self._folder, self._chunk_bytes = folder, chunk_bytes
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty_like(self, tensor: Tensor) -> Tensor:
        if (size := _aligned(tensor)) > len(self._free):
            self._free = self._map(max(size, self._chunk_bytes))
        own, self._free = self._free[: tensor.nbytes], self._free[size:]
        return own.view(tensor.dtype).view(tensor.shape)

    def _map(self, size: int) -> Tensor:
        with TemporaryFile(dir=self._folder) as file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)  # Or a full disk would be a SIGBUS.
            except OSError:
                cause = f"Quantizing needs {in_mib(size)} more for its working files. Make room in"
                raise RefusalError(f"{cause} {self._folder.parent}.") from None
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)


def empty_matrices(model: nn.Module) -> list[nn.Parameter]:
    """Lists the weight matrices of a model that is yet to be loaded, each once."""
    matrices = (
        parameter
        for module in model.modules()
        if hasattr(module, "quant_method")  # vLLM's linears and embeddings are made empty.
        for parameter in module.parameters(recurse=False)
        if parameter.ndim == 2
    )
    return list({id(each): each for each in matrices}.values())


def move_to_disk(model: nn.Module, folder: Path) -> None:
    """Backs the model's empty matrices by one file, so that experts can be stacked in place."""
    matrices = empty_matrices(model)
    memory = DiskMemory(folder, sum(map(_aligned, matrices)))
    for parameter in matrices:
        parameter.data = memory.empty_like(parameter)


def _aligned(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT
