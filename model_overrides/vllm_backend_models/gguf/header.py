"""Reads the header of one GGUF file, checking each count against the file's size.

The `gguf` package's reader trusts the counts, and takes 9 s and 500 MB for Qwen's vocabulary.
That of transformers trusts them too, and refuses the later parts of a split model.
"""

import math
import struct
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import (
    GGUF_DEFAULT_ALIGNMENT,
    GGUFReader,
    GGUFValueType,
)

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.blocks import FLOAT_TYPES, QUANTIZED_TYPES, STORED_TYPES
from vllm_backend_models.gguf.naming import MAGIC
from vllm_backend_models.gguf.reading import opened

_VERSIONS = 2, 3
_MOST_DIMENSIONS = 4
# Both are far beyond any model's. A wrong count in a large file would otherwise fill the memory.
_MOST_HEADER_BYTES, _MOST_ENTRIES = 128 << 20, 1 << 16
_LENGTH = struct.Struct("<Q")


class DamagedFileError(RefusalError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is cut short or damaged: {cause}. Copy or download it again.")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    type_name: str
    shape: tuple[int, ...]
    """The shape in torch's order, with the inputs last."""
    offset: int
    row_bytes: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Strings:
    """A list of strings in the header, read on demand, since most starts need no vocabulary."""

    path: Path
    offset: int
    count: int

    def read(self) -> list[str]:
        with opened(self.path) as file:
            file.seek(self.offset)
            reader = _Reader(file, self.path, self.path.stat().st_size, self.offset)
            return [reader.string() for _ in range(self.count)]


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[StoredTensor]


def read_header(path: Path) -> Header:
    with opened(path) as file:
        return parse_header(file, path, path.stat().st_size)


def parse_header(file: BinaryIO, path: Path, size: int) -> Header:
    """Parses a header without seeking, so `file` may be a download in progress."""
    if file.read(len(MAGIC)) != MAGIC:
        raise RefusalError(
            f"{path} is no GGUF file, since it does not begin with {MAGIC.decode()}. Download it "
            "again: a clone without Git LFS holds only a pointer to it."
        )
    return _Reader(file, path, size, len(MAGIC)).header()


class _Reader:
    def __init__(self, file: BinaryIO, path: Path, size: int, offset: int) -> None:
        self._file, self._path, self._size, self._offset = file, path, size, offset

    def header(self) -> Header:
        version, tensor_count, key_count = self._unpack("<IQQ")
        if version not in _VERSIONS:
            kind = f"of GGUF version {version}" if version < 1 << 16 else "big-endian"
            raise RefusalError(
                f"{self._path} is {kind}, and vllm-backend-plugin reads only little-endian files "
                "of versions 2 and 3. Convert the model again with a recent llama.cpp."
            )
        for count, what in (tensor_count, "tensors"), (key_count, "settings"):
            if count > _MOST_ENTRIES:
                raise DamagedFileError(self._path, f"its header claims {count:,} {what}")
        metadata = {}
        for _ in range(key_count):
            if (key := self.string()) in metadata:
                raise DamagedFileError(self._path, f"it sets {key!r} twice")
            metadata[key] = self._value(*self._unpack("<I"))
        tensors = [self._tensor() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise DamagedFileError(self._path, "its general.alignment is no power of two")
        start = self._offset + -self._offset % alignment
        tensors = [replace(each, offset=start + each.offset) for each in tensors]
        if (end := max((each.end for each in tensors), default=0)) > self._size:
            cause = f"its header claims {end:,} bytes, and it has {self._size:,}"
            raise DamagedFileError(self._path, cause)
        for first, second in pairwise(sorted(tensors, key=lambda each: each.offset)):
            if second.offset < first.end:
                raise DamagedFileError(self._path, f"{first.name} overlaps {second.name}")
        if stray := next((each for each in tensors if each.offset % alignment), None):
            raise DamagedFileError(self._path, f"{stray.name} is not aligned")
        return Header(metadata, tensors)

    def string(self) -> str:
        try:
            return self._take(*_LENGTH.unpack(self._take(_LENGTH.size))).decode()
        except UnicodeDecodeError:
            raise DamagedFileError(self._path, "a text in its header is not UTF-8") from None

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            (number,) = self._numbers(kind, 1)
            # The shortest digits give back the 1e-05 that was rounded to a float32.
            return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()
        kind, count = self._unpack("<IQ")
        if kind != GGUFValueType.STRING:
            return self._numbers(kind, count)
        strings = Strings(self._path, self._offset, count)
        self._require(count * _LENGTH.size)
        for _ in range(count):
            self._take(*_LENGTH.unpack(self._take(_LENGTH.size)))
        return strings

    def _numbers(self, kind: Any, count: int) -> np.ndarray:
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise DamagedFileError(self._path, f"a setting has the unknown type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _tensor(self) -> StoredTensor:
        name, (dimensions,) = self.string(), self._unpack("<I")
        if not 0 < dimensions <= _MOST_DIMENSIONS:
            raise DamagedFileError(self._path, f"a tensor has {dimensions:,} dimensions")
        *sizes, number, offset = self._unpack(f"<{dimensions}QIQ")
        type_name, span, block_bytes = STORED_TYPES.get(number, (f"number {number}", 0, 0))
        if type_name not in (served := [*QUANTIZED_TYPES, *FLOAT_TYPES]):
            raise RefusalError(
                f"{self._path} stores {name} in the type {type_name}, for which "
                f"vllm-backend-plugin has no kernels. Serve a file that keeps to "
                f"{', '.join(served)}, as Q4_K_M does."
            )
        may_be_empty = name.startswith("rope_factors_")  # Ollama writes them for every Phi-3.
        if sizes[0] % span or not (all(sizes) or may_be_empty):
            raise DamagedFileError(self._path, f"{name} is no whole number of {type_name} blocks")
        row_bytes = sizes[0] // span * block_bytes
        return StoredTensor(name, self._path, type_name, tuple(sizes[::-1]), offset, row_bytes)

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, count: int) -> bytes:
        self._require(count)
        self._offset += count
        if len(taken := self._file.read(count)) < count:  # A download may end early.
            raise DamagedFileError(self._path, "it ends inside its header")
        return taken

    def _require(self, count: int) -> None:
        if (end := self._offset + count) > self._size or end > _MOST_HEADER_BYTES:
            cause = f"its header alone claims {end:,} bytes or more, and it has {self._size:,}"
            raise DamagedFileError(self._path, cause)
