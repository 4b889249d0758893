"""Reports the verdict that `vllm serve` would reach on a model."""

from pathlib import Path
from typing import Any

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from vllm_backend_models.families import find_family, why_unfused
from vllm_backend_models.gguf.naming import is_gguf
from vllm_backend_plugin.cli.diagnosis import Report
from vllm_backend_plugin.engine.platform import HostPlatform
from vllm_backend_plugin.startup.arguments import checked_config
from vllm_backend_plugin.startup.gguf import redirect_gguf
from vllm_backend_plugin.startup.schemes import weight_bits
from vllm_backend_plugin.startup.splits import recommended_split
from vllm_backend_plugin.startup.verdict import Verdict
from vllm_backend_plugin.weights.sizes import loaded_bytes
from vllm_backend_plugin.weights.sources.files import read_headers
from vllm_backend_plugin.weights.sources.gguf.locating import NotDownloadedError


def examine_model(report: Report, options: dict[str, Any]) -> None:
    """`options` are those of `EngineArgs`. It raises what `vllm serve` would raise."""
    try:
        redirect_gguf(arguments := EngineArgs(**options), download=False)
    except NotDownloadedError as error:
        report.warnings.append(f"{error} Download it to check the rest.")
        return
    config = checked_config(arguments)
    model, verdict = config.model_config, Verdict(config)
    report.sections["model"] = facts = {
        "name": model.served_model_name,
        "architecture": model.hf_config.architectures[0],
        "forward": _forward(model),
        "dtype": str(model.dtype).removeprefix("torch."),
        "int8": model.quantization is not None,
    }
    if model.quantization:
        facts["weight_bits"] = weight_bits(config)
    if types := (model.model_arch_config.quantization_config or {}).get("gguf_types"):
        facts["gguf_types"] = ", ".join(types)
    if verdict.checkpoint and is_gguf(last := verdict.checkpoint.files[-1]):
        facts |= _projector(last, model)
    if memory := verdict.memory:
        facts["weight_bytes"], facts["cache_tokens"] = memory.weight_bytes, memory.cache_tokens
        facts["max_model_len"] = model.max_model_len
    if not isinstance(current_platform, HostPlatform):
        return  # another device's memory and kernels are not ours to judge
    report.sections["split"] = recommended_split(model, memory.weight_bytes if memory else 0)
    verdict.require_servable(always_build=True)
    if memory is None:
        report.warnings.append("The weights' size is unknown. Download the model to check it.")
    elif memory.cache_tokens < model.max_model_len:
        report.warnings.append(
            f"The default KV cache may hold only {memory.cache_tokens:,} of the model's "
            f"{model.max_model_len:,} tokens of context. For more, set --kv-cache-memory-bytes."
        )


def _projector(file: Path, model: ModelConfig) -> dict[str, Any]:
    """Describes a GGUF model's projector, which is its last file, and part of its weights."""
    if not model.is_multimodal_model:
        return {"projector": None}
    return {
        "projector": str(file),
        "projector_size_bytes": loaded_bytes(model, read_headers(file), 8),
    }


def _forward(model: ModelConfig) -> str:
    family, cause = find_family(model.hf_config), why_unfused(model.hf_config)
    if family and not cause:
        return f"the fused decoder, as {family.name}"
    return f"vLLM's, because {cause}"
