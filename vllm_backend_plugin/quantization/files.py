"""Finds a checkpoint's files, and reads them a tensor at a time."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.transformers_utils.utils import parse_safetensors_file_metadata

from vllm_backend_models.patches import PatchSet

FILE_PATCHES = PatchSet("vLLM names no file when a shard's header is cut short.")


def open_shard(file: Path) -> Any:
    try:
        # Mapping it would hold all its pages in memory, beside the model's copy.
        return safe_open(file, framework="pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{_cut_short(file)} ({error})") from None


@FILE_PATCHES.replaces("vllm.transformers_utils.config.parse_safetensors_file_metadata")
def _read_header(path: str | Path) -> dict[str, Any]:
    open_shard(Path(path))
    return parse_safetensors_file_metadata(path)


def weight_files(loader: DefaultModelLoader, model: str, revision: str | None) -> list[Path]:
    """Downloads them if need be, and refuses any that is cut short."""
    files = list(map(Path, loader._prepare_weights(model, None, revision, True, None)[1]))
    for file in files:
        if file.suffix == ".safetensors":
            open_shard(file)
        elif not zipfile.is_zipfile(file):
            with file.open("rb") as start:
                if start.read(1) != pickle.PROTO:  # before torch 1.6, files were bare pickles
                    raise ValueError(_cut_short(file))
    return files


def with_config(weights: list[Path]) -> list[Path]:
    return [*weights, *weights[0].parent.glob("config.json")]


def _cut_short(file: Path) -> str:
    return f"{file} is cut short or damaged. Copy or download it again."
