"""Writes the small folders that stand in for a GGUF model, so that vLLM reads it as any other."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from blake3 import blake3

from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_models.gguf.naming import PARTS_FILE, model_name
from vllm_backend_models.gguf.reading import opened
from vllm_backend_plugin.weights import cache
from vllm_backend_plugin.weights.cache.keys import Kind
from vllm_backend_plugin.weights.sources.gguf import tokenizer
from vllm_backend_plugin.weights.sources.gguf.config import generation_config
from vllm_backend_plugin.weights.sources.gguf.image_model import ImageModel
from vllm_backend_plugin.weights.sources.gguf.pooling import pipeline_files


def model_folder(
    model: GgufModel, config: dict[str, Any], images: ImageModel | None = None
) -> Path:
    """Returns the config's folder. It has the model's name, which its cache entries take."""
    name = model_name(model.path) or "model"
    settings: dict[str, Any] = {
        "config.json": config,
        "generation_config.json": generation_config(model),
        PARTS_FILE: list(map(str, model.parts + (images.projector.parts if images else ()))),
    }
    if images:
        settings |= images.files()
    files = {file: json.dumps(each, indent=2).encode() for file, each in settings.items()}
    files |= pipeline_files(model)

    def fill(entry: Path) -> None:
        for file, contents in files.items():
            (path := entry / name / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)

    digests = {file: blake3(contents).hexdigest() for file, contents in files.items()}
    return cache.provide(_key("config", model, digests), fill) / name


def tokenizer_folder(model: GgufModel, roles: dict[str, str] | None = None) -> Path:
    """Returns the tokenizer's folder. Beside the config, transformers would pick another class."""
    write = partial(tokenizer.write_tokenizer, model, roles=roles)
    return cache.provide(_key("tokenizer", model, roles), write)


def _key(kind: Kind, model: GgufModel, settings: Any = None) -> cache.Key:
    """Returns a cache key from the header alone, so that `doctor` need not read the weights."""
    offsets = (each.offset for each in model.tensors.values() if each.path == model.path)
    with opened(model.path) as file:
        header = blake3(file.read(min(offsets, default=-1))).hexdigest()
    return cache.Key(kind, model_name(model.path), model.path, header=header, settings=settings)
