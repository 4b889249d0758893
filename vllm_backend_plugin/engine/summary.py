"""The line of the log that says how a model is being served."""

from vllm.config import VllmConfig

from vllm_backend_ops.registry import Backend
from vllm_backend_plugin.system.sizes import in_gib
from vllm_backend_plugin.weights.schemes.smoothquant import SmoothQuantConfig


def summary(config: VllmConfig, backend: Backend, fused: bool, threads: int, cache: int) -> str:
    """Returns the log line. `cache` is the size limit of this worker's KV cache, in bytes."""
    model, kind = config.model_config, config.cache_config.cache_dtype
    floats = str(model.dtype).removeprefix("torch.")
    forward = "the fused decoder" if fused else "vLLM's forward and the plugin's ops"
    weights = _quantization(config) if config.quant_config else floats
    kv_cache = f"up to {in_gib(cache)} in {floats if kind == 'auto' else kind}" if cache else "none"
    return (
        f"{model.hf_config.architectures[0]} runs on {forward}. Weights: {weights}. "
        f"KV cache: {kv_cache}. Threads: {threads}, on {backend.name} "
        f"({backend.device.description})."
    )


def _quantization(config: VllmConfig) -> str:
    if isinstance(config.quant_config, SmoothQuantConfig):
        return f"SmoothQuant, in {config.quant_config.weight_bits} bits"
    stored = config.model_config.model_arch_config.quantization_config or {}
    if types := stored.get("gguf_types"):
        return f"GGUF, in {', '.join(types)}"
    return str(stored.get("quant_method") or "quantized, as stored")
