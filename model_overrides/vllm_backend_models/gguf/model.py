"""A GGUF model: the settings and the tensors of one file, or of all the parts of a split one."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from textwrap import shorten
from typing import Any, TypeVar

import numpy as np

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.header import DamagedFileError, StoredTensor, read_header
from vllm_backend_models.gguf.naming import parts_of
from vllm_backend_models.gguf.ollama import in_usual_dialect
from vllm_backend_models.gguf.reading import refusing_unreadable

T = TypeVar("T")


@dataclass(frozen=True)
class GgufModel:
    parts: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @property
    def path(self) -> Path:
        return self.parts[0]

    @property
    def architecture(self) -> str:
        return self.setting("general.architecture", str)

    def setting(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Returns a metadata value of this `kind`. Without a `default`, the file must have it."""
        value = self.metadata.get(key, default)
        if type(value) is not kind:
            fault = "missing" if value is None else f"no single {kind.__name__}"
            raise RefusalError(
                f"{self.path}: its {key} is {fault}. Convert the model again with llama.cpp."
            )
        return value

    def integers(self, key: str, default: list[int]) -> list[int]:
        values = self.metadata.get(key)
        if values is None:
            return default
        if not (isinstance(values, np.ndarray) and values.dtype.kind in "iu"):
            raise self.invalid(key, "a list of integers")
        return values.tolist()

    def shown(self, key: str) -> str:
        """Returns a setting's value as one short line."""
        value = self.metadata.get(key)
        return shorten(str(value.tolist() if isinstance(value, np.ndarray) else value), 200)

    def invalid(self, key: str, wanted: str) -> RefusalError:
        return RefusalError(
            f"{self.path} sets {key} to {self.shown(key)}, which must be {wanted}. Download it "
            "again, or convert the model again with llama.cpp."
        )


def open_model(path: Path) -> GgufModel:
    """Opens the model that `path` is a part of. Only headers are read, and they are cached."""
    parts = tuple(parts_of(path.absolute()))
    with refusing_unreadable(path):
        _require_parts(path, parts)
        stamps = tuple((each.st_size, each.st_ctime_ns) for each in map(Path.stat, parts))
    return _read_parts(parts, stamps)


def _require_parts(path: Path, parts: tuple[Path, ...]) -> None:
    for part in (path, *parts):
        if not part.is_file():
            remedy = "Check the path"
            if any(map(Path.is_file, parts)):
                remedy = f"The model has {len(parts)} parts. Copy or download all into one folder"
            raise RefusalError(f"{part} is missing. {remedy}.")


@lru_cache(maxsize=2)
def _read_parts(parts: tuple[Path, ...], _stamps: object) -> GgufModel:
    headers = list(map(read_header, parts))
    for index, (part, header) in enumerate(zip(parts, headers, strict=True)):
        # Merging the parts leaves a count of 0.
        own = GgufModel((part,), header.metadata, {})
        place = own.setting("split.no", int, 0), own.setting("split.count", int, 0) or 1
        if place != (index, len(parts)):
            raise RefusalError(
                f"{part} is part {place[0] + 1} of {place[1]}, which its name does not say. Put "
                "all the parts in one folder, with names that end as in -00001-of-00002.gguf."
            )
    stored = [tensor for header in headers for tensor in header.tensors]
    model = GgufModel(parts, headers[0].metadata, {tensor.name: tensor for tensor in stored})
    claimed = model.setting("split.tensors.count", int, len(stored))
    if not claimed == len(stored) == len(model.tensors):
        cause = f"it claims {claimed:,} tensors, and there are {len(model.tensors):,}"
        raise DamagedFileError(model.path, cause)
    return GgufModel(parts, *in_usual_dialect(model.metadata, model.tensors))
