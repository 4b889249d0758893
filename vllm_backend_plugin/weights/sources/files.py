"""Finds the files of a folder that hold the weights, by transformers' rule."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from vllm.model_executor.model_loader.weight_utils import (
    filter_files_not_needed_for_inference,
    get_safetensors_files_in_index,
)
from vllm.transformers_utils.utils import parse_safetensors_file_metadata

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.naming import PARTS_FILE, is_gguf

Headers = dict[str, dict[str, Any]]
"""Each tensor's `shape` and `dtype`, by its name, as a safetensors header has them."""


class _Naming(NamedTuple):
    usual_name: str
    """The name of an unsharded file. Shards are listed in this name plus `.index.json`."""
    pattern: str


_SAFETENSORS = _Naming("model.safetensors", "*.safetensors")
_BIN, _PT = _Naming("pytorch_model.bin", "*.bin"), _Naming("model.pt", "*.pt")
NAMINGS = {
    "hf": (_SAFETENSORS, _BIN, _PT),
    "safetensors": (_SAFETENSORS,),
    "fastsafetensors": (_SAFETENSORS,),
    "instanttensor": (_SAFETENSORS,),
    "mistral": (_Naming("consolidated.safetensors", "consolidated*.safetensors"),),
    "npcache": (_BIN,),
    "pt": (_PT,),
}
"""What each `--load-format` looks for, in order."""


class MissingWeightsError(RefusalError):
    pass


class RepeatedTensorError(RefusalError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    files: list[Path]
    headers: Headers


def find_checkpoint(folder: Path, load_format: str, usual_names_only: bool = False) -> Checkpoint:
    """Finds the weights and reads their headers. Refuses a bad file or a repeated tensor name."""
    namings = NAMINGS[load_format]
    files = _gguf_parts(folder) or _named_files(folder, namings)
    if not files and not usual_names_only:
        files = _files_by_pattern(folder, namings)
    if not files:
        wanted = " or ".join(naming.usual_name for naming in namings[:2])
        raise MissingWeightsError(
            f"{folder} holds no weights, such as {wanted}. Copy or download the model again."
        )
    headers: Headers = {}
    holders: dict[str, Path] = {}
    for file in files:
        for name, header in read_headers(file).items():
            if holders.setdefault(name, file) != file:
                raise RepeatedTensorError(
                    f"The tensor {name} is in both {holders[name]} and {file}. Move the file that "
                    "is no part of the model out of the folder."
                )
            headers[name] = header
    return Checkpoint(folder, files, headers)


def is_shard(file: Path) -> bool:
    """Tells whether `open_shard` can read it a tensor at a time."""
    return file.suffix == ".safetensors" or is_gguf(file)


def open_shard(file: Path) -> Any:
    if is_gguf(file):
        # The gguf package takes a while to import, which other starts should not pay for.
        from vllm_backend_plugin.weights.sources.gguf.tensors import GgufShard

        return GgufShard(file)
    try:
        # Mapping it would hold all its pages in memory, beside the model's copy.
        return safe_open(file, framework="pt", backend="pread")
    except SafetensorError as error:
        raise _damaged(file, error) from None


def read_headers(file: Path) -> Headers:
    if file.suffix == ".safetensors":
        open_shard(file)
        headers = parse_safetensors_file_metadata(file)
        headers.pop("__metadata__", None)
        return headers
    if is_gguf(file):
        return open_shard(file).headers()
    try:
        tensors = torch.load(file, map_location="meta", weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise _damaged(file, error) from None
    return {
        name: {
            "shape": list(tensor.shape),
            "dtype": f"{'F' if tensor.is_floating_point() else 'I'}{8 * tensor.itemsize}",
        }
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor)
    }


def _gguf_parts(folder: Path) -> list[Path]:
    listing = folder / PARTS_FILE
    return list(map(Path, json.loads(listing.read_bytes()))) if listing.is_file() else []


def _named_files(folder: Path, namings: Sequence[_Naming]) -> list[Path]:
    names = [
        name for each in namings for name in (each.usual_name, f"{each.usual_name}.index.json")
    ]
    if _SAFETENSORS in namings and (config := folder / "config.json").is_file():
        chosen = json.loads(config.read_bytes()).get("transformers_weights")
        names = [chosen, *names] if chosen else names
    for file in filter(Path.is_file, (folder / name for name in names)):
        if files := _indexed_files(file) if file.suffix == ".json" else [file]:
            return files
    return []


def _indexed_files(index: Path) -> list[Path]:
    """Lists an index's files. If none exists, the index is a leftover, and the list is empty."""
    try:
        files = list(map(Path, get_safetensors_files_in_index(str(index.parent), index.name)))
    except (json.JSONDecodeError, KeyError) as error:
        raise _damaged(index, error) from None
    missing = [file for file in files if not file.is_file()]
    if 0 < len(missing) < len(files):
        raise MissingWeightsError(
            f"{missing[0]} is missing, though {index.name} lists it. Copy or download it again."
        )
    return [] if missing else files


def _files_by_pattern(folder: Path, namings: Sequence[_Naming]) -> list[Path]:
    """Finds the shards of tools that name them in their own way, and write no index."""
    for naming in namings:
        names = filter_files_not_needed_for_inference([f.name for f in folder.glob(naming.pattern)])
        names = [name for name in names if not name.startswith(("adapter_model.", "."))]
        # Mistral's own format is a second copy of the model, unless it is the only one.
        if names := [name for name in names if not name.startswith("consolidated")] or names:
            return [folder / name for name in sorted(names)]
    return []


def _damaged(file: Path, error: Exception) -> RefusalError:
    cause = str(error).partition("\n")[0]
    return RefusalError(f"{file} is cut short or damaged. Copy or download it again. ({cause})")
