"""Names entries by all that their bytes depend on."""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from vllm.config import VllmConfig
from vllm.v1.request import Request

from vllm_backend_ops.registry import load_backend
from vllm_backend_plugin.startup.speculation import drafting_of
from vllm_backend_plugin.weights.cache.checksums import CHECKSUMS
from vllm_backend_plugin.weights.cache.digests import file_digest
from vllm_backend_plugin.weights.cache.keys import code_version
from vllm_backend_plugin.weights.plan import plan_of

# These rotaries change with the context's length. Otherwise that may differ from start to start.
_SCALED_BY_CONTEXT = "longrope", "dynamic"


def engine_digest(config: VllmConfig, groups: list[Any]) -> bytes:
    """Returns a digest of the weights, the settings, the arithmetic and the cache's layout."""
    model, parallel, plan = config.model_config, config.parallel_config, plan_of(config.load_config)
    assert plan
    weights = [plan.conversion / CHECKSUMS] if plan.conversion else list(plan.files)
    # Beside the weights lie the settings of quantizers and of image processors.
    files = weights + sorted(weights[0].parent.glob("*config.json"))
    settings = {k: v for k, v in model.hf_config.to_dict().items() if k != "_name_or_path"}
    text = json.dumps(settings, sort_keys=True, default=str)
    backend, head = load_backend(), drafting_of(config).separate_head
    parts = [
        [*map(file_digest, files), text, model.architecture, str(model.dtype)],
        model.max_model_len if any(kind in text for kind in _SCALED_BY_CONTEXT) else None,
        [model.disable_sliding_window, model.runner_type, config.cache_config.cache_dtype],
        config.cache_config.kv_cache_dtype_skip_layers,
        repr(model.multimodal_config),
        [parallel.tensor_parallel_size, parallel.pipeline_parallel_size],
        [group.block_size for group in groups],
        [drafting_of(config).own_head, head and head.model],
        [code_version(), torch.__version__, backend.name, backend.device.description, os.getuid()],
    ]
    return blake3(json.dumps(parts, sort_keys=True, default=str).encode()).digest()


def engine_folder(root: Path, model_name: str, digest: bytes) -> Path:
    return root / f"{_stem(model_name)}-{digest[:8].hex()}"


def model_folders(root: Path, model_name: str) -> Iterator[Path]:
    """Yields the folders of a model's engines, whatever their settings."""
    with suppress(OSError):
        yield from root.glob(f"{glob.escape(_stem(model_name))}-{'?' * 16}")


def _stem(model_name: str) -> str:
    return Path(model_name).name.lstrip(".") or "model"


def prefix_keys(request: Request, length: int, unit: int) -> dict[int, str]:
    """Returns the key of each prefix of up to `length` tokens that is a multiple of `unit`.

    There are none for a request whose input has no lasting name.
    """
    salt = getattr(request, "lasting_salt", None) if request.lora_request else [request.cache_salt]
    if salt is None or request.prompt_embeds is not None:
        return {}
    hasher, keys = blake3(json.dumps(salt).encode()), {}
    tokens = np.array(request.all_token_ids[:length], dtype=np.int32)
    media = [
        (x.mm_position.offset, x.mm_position.length, x.identifier) for x in request.mm_features
    ]
    for end in range(unit, len(tokens) + 1, unit):
        begun = [each for each in media if end - unit <= each[0] < end]
        hasher.update(tokens[end - unit : end].tobytes() + json.dumps(begun).encode())
        keys[end] = hasher.hexdigest(16)
    return keys
