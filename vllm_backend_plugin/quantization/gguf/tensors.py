"""Reads a GGUF model's tensors under the names, and in the order of rows, that transformers has."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from vllm_backend_plugin.quantization.gguf.architectures import architecture_of
from vllm_backend_plugin.quantization.gguf.blocks import FLOAT_TYPES, repack
from vllm_backend_plugin.quantization.gguf.header import DamagedFileError, StoredTensor
from vllm_backend_plugin.quantization.gguf.model import GgufModel, open_model

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
ROTARY_FACTORS = {f"rope_{kind}.weight" for kind in ("freqs", "factors_long", "factors_short")}

_OUTER_MODULES = {"token_embd": EMBEDDING, "output_norm": "model.norm", "output": HEAD}
_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<role>\w+)\.(?P<kind>weight|bias)")
_WEIGHTS_AT_A_TIME = 1 << 20  # Their copies then stay in the processor's cache.


def module_tensors(model: GgufModel) -> dict[tuple[str, str], StoredTensor]:
    """Finds each module's `weight` and `bias`. A layer's experts are one module, in a stack."""
    modules, found = architecture_of(model).modules, {}
    for name, tensor in model.tensors.items():
        if name in ROTARY_FACTORS:  # They go in the config.
            continue
        parsed = _NAME.fullmatch(name)
        known = modules if parsed and parsed["layer"] else _OUTER_MODULES
        if not parsed or parsed["role"] not in known:
            raise ValueError(
                f"{tensor.path} holds {name}, which vllm-backend-plugin cannot read from GGUF for "
                "this architecture. Serve the model's Hugging Face checkpoint."
            )
        layer = f"model.layers.{parsed['layer']}." if parsed["layer"] else ""
        found[layer + known[parsed["role"]], parsed["kind"]] = tensor
    return found


def read_rows(tensor: StoredTensor, rows: range) -> Tensor:
    """Returns floats as they are stored, and blocks as the grouped format's rows."""
    with tensor.path.open("rb") as file:  # Mapping it would hold its pages beside the model's copy.
        file.seek(tensor.offset + rows.start * tensor.row_bytes)

        def take(count: int) -> np.ndarray:
            stored = np.empty((count, tensor.row_bytes), np.uint8)
            if file.readinto(stored.data) < stored.nbytes:
                raise DamagedFileError(tensor.path, f"it ends inside {tensor.name}")
            return stored

        if dtype := FLOAT_TYPES.get(tensor.type_name):
            return torch.from_numpy(take(len(rows))).view(dtype)
        step, result = max(1, _WEIGHTS_AT_A_TIME // tensor.shape[-1]), torch.empty(0)
        for first in range(0, len(rows), step):
            stored = take(min(step, len(rows) - first))
            try:
                piece = repack(tensor.type_name, stored)
            except FloatingPointError:
                cause = f"the scales of {tensor.name} are not finite"
                raise DamagedFileError(tensor.path, cause) from None
            result = result if first else piece.new_empty(len(rows), piece.shape[1])
            result[first : first + step] = piece
        return result


@dataclass(frozen=True)
class _Slice:
    """One tensor of the original checkpoint, which may be one expert's share of a stack."""

    stored: StoredTensor
    index: int
    shape: tuple[int, ...]
    interleaved_heads: int
    offset: float

    def get_dtype(self) -> str:
        return self.stored.type_name if self.stored.type_name in FLOAT_TYPES else "U8"

    def get_shape(self) -> list[int]:
        in_bytes = self.get_dtype() == "U8"
        return [*self.shape[:-1], self.stored.row_bytes if in_bytes else self.shape[-1]]

    def read(self) -> Tensor:
        count = math.prod(self.shape[:-1])
        tensor = read_rows(self.stored, range(self.index * count, (self.index + 1) * count))
        tensor = tensor.view(*self.shape[:-1], -1)
        if heads := self.interleaved_heads:
            tensor = tensor.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        return tensor - self.offset if self.offset else tensor


class GgufShard:
    """One of a model's files, with the methods that the loaders use of a safetensors file."""

    def __init__(self, path: Path) -> None:
        slices = _slices(open_model(path))
        self._slices = {name: each for name, each in slices if each.stored.path == path}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        """Does nothing, since each read opens the file."""

    def keys(self) -> list[str]:
        return list(self._slices)

    def headers(self) -> dict[str, dict[str, Any]]:
        slices = self._slices.items()
        return {name: {"shape": x.get_shape(), "dtype": x.get_dtype()} for name, x in slices}

    def get_slice(self, name: str) -> _Slice:
        return self._slices[name]

    def get_tensor(self, name: str) -> Tensor:
        return self._slices[name].read()


def _slices(model: GgufModel) -> Iterator[tuple[str, _Slice]]:
    architecture, heads = architecture_of(model), {}
    if architecture.interleaves_rotary:
        key = f"{model.metadata['general.architecture']}.attention.head_count"
        queries = model.setting(key, int)
        heads = {"q_proj": queries, "k_proj": model.setting(f"{key}_kv", int, queries)}
    for (module, kind), stored in module_tensors(model).items():
        parent, _, own = module.rpartition(".")
        kind = kind if stored.type_name in FLOAT_TYPES else f"q{kind}"
        if parent.endswith(".experts"):
            for index in range(stored.shape[0]):
                yield (
                    f"{parent}.{index}.{own}.{kind}",
                    _Slice(stored, index, stored.shape[1:], 0, 0),
                )
            continue
        offset = architecture.norm_offset if own.endswith("norm") else 0
        name = module if own == "sinks" else f"{module}.{kind}"  # They are a bare parameter.
        yield name, _Slice(stored, 0, stored.shape, heads.get(own, 0), offset)
