"""Recognizes GGUF files and parses their names. Every start imports this, so it imports little."""

import re
from pathlib import Path, PurePath
from typing import TypeVar

from vllm_backend_models.gguf.reading import opened

P = TypeVar("P", bound=PurePath)

MAGIC = b"GGUF"
PARTS_FILE = "gguf_parts.json"
"""The file that lists a GGUF model's parts, in the folder that stands in for the model."""

_ENDING = re.compile(r"(?:-(?P<number>\d{5})-of-(?P<count>\d{5}))?\.gguf$", re.IGNORECASE)
_TAGGED = re.compile(r"(?P<place>[^:]+):(?P<tag>[\w.+-]+)")


def has_gguf_suffix(path: PurePath) -> bool:
    return path.suffix.lower() == ".gguf"


def is_gguf(path: Path) -> bool:
    """Recognizes a GGUF file by its suffix, or by its magic bytes, since blobs have no suffix."""
    if not path.is_file():
        return has_gguf_suffix(path) and not path.exists()
    with opened(path) as file:
        return has_gguf_suffix(path) or file.read(len(MAGIC)) == MAGIC


def model_name(path: PurePath) -> str:
    """Returns the file's name without its suffix, and without the number of a part."""
    return _ENDING.sub("", path.name)


def parts_of(path: P) -> list[P]:
    """Names all the files of the model that `path` is one of."""
    ending = _ENDING.search(path.name)
    if not ending or not (count := int(ending["count"] or 0)):
        return [path]
    names = (f"{model_name(path)}-{n:05}-of-{count:05}{path.suffix}" for n in range(1, count + 1))
    return list(map(path.with_name, names))


def split_tag(model: str) -> tuple[str, str] | None:
    """Splits `owner/repo:Q4_K_M`, or a folder with such a tag, at the colon."""
    tagged = _TAGGED.fullmatch(str(model))
    return (tagged["place"], tagged["tag"]) if tagged and not Path(model).exists() else None
