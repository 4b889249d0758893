"""Tells the files that a conversion wrote in a folder from those that a user has put there.

The names here are those of every released format. Nothing here imports vLLM.
"""

import filecmp
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

INDEX = "model.safetensors.index.json"
_COPIED_FILES = "copied_files"
_SETTINGS = {INDEX, "config.json", "quantize_config.json"}


def index_metadata(copied: Iterable[Path], origin: Path) -> dict[str, Any]:
    """Returns the index's metadata, with a digest of each file copied from the float model."""
    digests = {str(file.relative_to(origin)): _digest(file) for file in sorted(copied)}
    return {_COPIED_FILES: digests}


def is_conversion(folder: Path) -> bool:
    settings = _section(folder / "config.json", "quantization_config")
    # vllm-mlu's own checkpoints have no such key, and ours in its layout have a measurement.
    marked = any(key == "format_version" or key.startswith("measured_") for key in settings)
    return settings.get("quant_method") == "smoothquant" and marked


def users_files(folder: Path, float_model: Path | None) -> list[str]:
    """Lists the names in `folder` that are neither parts of its checkpoint nor unchanged copies.

    Older checkpoints keep no record of their copies, so those are compared with `float_model`'s.
    """
    recorded = _section(folder / INDEX, "metadata").get(_COPIED_FILES, {})
    written = {*_SETTINGS, *_section(folder / INDEX, "weight_map").values()}

    def is_ours(path: Path) -> bool:
        name = str(path.relative_to(folder))
        if path.is_dir():
            holds_copies = any(each.startswith(f"{name}/") for each in recorded)
            return holds_copies and all(map(is_ours, path.iterdir()))
        if not path.is_file():
            return False
        if name in written:
            return True
        if name in recorded:
            return _digest(path) == recorded[name]
        original = float_model and float_model / name
        return bool(original and original.is_file() and filecmp.cmp(path, original, shallow=False))

    return sorted(path.name for path in folder.iterdir() if not is_ours(path))


def _section(file: Path, key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())[key])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return {}


def _digest(file: Path) -> str:
    with file.open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest()
