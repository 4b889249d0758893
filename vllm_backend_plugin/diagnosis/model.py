"""Whether a model is supported and fits, from its config and its files' headers alone."""

import math
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_backend_models.families import find_family
from vllm_backend_models.family import NotExpressibleError
from vllm_backend_plugin import host
from vllm_backend_plugin.diagnosis.report import Report, in_gib
from vllm_backend_plugin.platform import HostPlatform
from vllm_backend_plugin.quantization.loader import LOAD_FORMAT
from vllm_backend_plugin.quantization.start_up import adopt_side_file
from vllm_backend_plugin.support import check_supported
from vllm_backend_plugin.worker.kv_memory import DEFAULT_LIMIT, GIB

# What the API server and each worker hold before any weight.
_PROCESS_BYTES = GIB


def examine_model(report: Report, options: dict[str, Any], workers: int) -> None:
    """`options` are those of `EngineArgs`. Raises what `vllm serve` would raise of the config."""
    converts = options["quantization"] is not None
    # Without these two, nothing is converted or downloaded.
    dry_run = {"quantization": None, "load_format": LOAD_FORMAT}
    config = EngineArgs(**options | dry_run).create_engine_config()
    model = config.model_config
    if not model.quantization:
        adopt_side_file(config)
    converts &= not model.quantization
    model.quantization = model.quantization or options["quantization"]
    if isinstance(current_platform, HostPlatform):
        check_supported(config)
    report.sections["model"] = facts = {
        "name": model.model,
        "architecture": model.hf_config.architectures[0],
        "forward": _forward(model),
        "dtype": str(model.dtype).removeprefix("torch."),
        "int8": model.quantization is not None,
    }
    if (sizes := _weight_bytes(model)) is None:
        if Path(model.model).is_dir():
            report.errors.append(f"{model.model} holds no weights. Copy or download it again.")
        else:
            report.warnings.append("The weights' size is unknown. Download the model to check it.")
        return
    loaded, in_int8 = sizes
    room = min(host.total_memory(), host.free_memory(1) + host.used_memory())
    room -= (1 + workers) * _PROCESS_BYTES
    weights = in_int8 if converts else loaded
    per_token = 2 * model.get_total_num_hidden_layers() * model.dtype.itemsize
    per_token *= model.get_total_num_kv_heads() * model.get_head_size()
    tokens = max(0, min(workers * DEFAULT_LIMIT, (room - weights) // 2)) // per_token
    facts |= {"weight_bytes": weights, "cache_tokens": tokens, "max_model_len": model.max_model_len}
    if weights >= room:
        smaller = "a smaller model" if facts["int8"] else "a smaller model or an int8 checkpoint"
        report.errors.append(
            f"The weights take {in_gib(weights)}, and there is room for {in_gib(max(room, 0))}. "
            f"Give the server more memory, or serve {smaller}."
        )
    elif loaded >= room:
        report.errors.append(
            f"Quantizing needs room for the {in_gib(loaded)} float model, and there is "
            f"{in_gib(room)}. Run `vllm-backend quantize` on a larger host, and serve its result."
        )
    elif tokens < model.max_model_len:
        report.warnings.append(
            f"The default KV cache may hold only {tokens:,} of the model's {model.max_model_len:,} "
            "tokens of context. For more, set --kv-cache-memory-bytes."
        )


def _forward(model: ModelConfig) -> str:
    family = find_family(model.hf_config)
    if family is None:
        return "vLLM's, because no family describes it"
    try:
        family.check(model.hf_text_config)
    except NotExpressibleError as cause:
        return f"vLLM's, because {cause}"
    return f"the fused decoder, as {family.name}"


def _weight_bytes(model: ModelConfig) -> tuple[int, int] | None:
    """As they are loaded, and as they would be after a conversion."""
    loaded = in_int8 = 0
    size = model.dtype.itemsize
    for name, tensor in get_safetensors_params_metadata(
        model.model, revision=model.revision
    ).items():
        if name == "__metadata__":
            continue
        count = math.prod(tensor["shape"])
        if name.endswith("_blocks"):  # MXFP4, which is widened
            loaded, in_int8 = loaded + 2 * count * size, in_int8 + 2 * count
        elif "F" not in tensor["dtype"]:
            stored = count * max(1, int("0" + tensor["dtype"].lstrip("IUBOL")) // 8)
            loaded, in_int8 = loaded + stored, in_int8 + stored
        else:
            # A tied head gets an int8 copy of the embedding.
            tied = getattr(model.hf_text_config, "tie_word_embeddings", False)
            loaded += count * size
            in_int8 += count * (size + tied if "embed" in name else 1)
    if not loaded and Path(model.model).is_dir():
        loaded = in_int8 = sum(file.stat().st_size for file in Path(model.model).glob("*.bin"))
    return (loaded, in_int8) if loaded else None
