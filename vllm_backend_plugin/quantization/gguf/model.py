"""A GGUF model: the settings and the tensors of one file, or of all the parts of a split one."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.quantization.gguf.header import (
    DamagedFileError,
    StoredTensor,
    read_header,
)
from vllm_backend_plugin.quantization.gguf.naming import parts_of

T = TypeVar("T")


@dataclass(frozen=True)
class GgufModel:
    parts: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @property
    def path(self) -> Path:
        return self.parts[0]

    def setting(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a `default`, the file must have it."""
        value = self.metadata.get(key, default)
        if not isinstance(value, kind):
            fault = "missing" if value is None else f"no single {kind.__name__}"
            raise RefusalError(
                f"{self.path}: its {key} is {fault}. Convert the model again with llama.cpp."
            )
        return value


def open_model(path: Path) -> GgufModel:
    """`path` is any of its parts. It reads only headers, and those once while they are the same."""
    parts = tuple(parts_of(path.absolute()))
    for part in (path, *parts):
        if not part.is_file():
            remedy = "Check the path"
            if any(map(Path.is_file, parts)):
                remedy = f"The model has {len(parts)} parts. Copy or download all into one folder"
            raise RefusalError(f"{part} is missing. {remedy}.")
    stamps = ((each.st_size, each.st_ctime_ns) for each in map(Path.stat, parts))
    return _read_parts(parts, tuple(stamps))


@lru_cache(maxsize=2)
def _read_parts(parts: tuple[Path, ...], _stamps: object) -> GgufModel:
    headers = list(map(read_header, parts))
    for index, (part, header) in enumerate(zip(parts, headers, strict=True)):
        # Merging the parts leaves a count of 0.
        place = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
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
    return model
