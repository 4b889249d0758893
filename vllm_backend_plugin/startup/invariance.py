"""Obeys VLLM_BATCH_INVARIANT=1 where our kernels are invariant, and refuses it elsewhere."""

from vllm import envs
from vllm.config import ModelConfig

from vllm_backend_errors import RefusalError
from vllm_backend_models.families import why_unfused
from vllm_backend_ops.registry import load_backend


def require_invariance(model: ModelConfig, fused: bool = True) -> None:
    """Refuses the setting if it cannot hold. `fused` is false if vLLM's forward was kept."""
    if envs.VLLM_BATCH_INVARIANT and (obstacle := _obstacle(model, fused)):
        raise RefusalError(
            f"VLLM_BATCH_INVARIANT=1 cannot be promised for {model.model}, because {obstacle}. "
            "Unset it, or serve a text model on the fused decoder."
        )


def _obstacle(model: ModelConfig, fused: bool) -> str | None:
    if not (backend := load_backend()).device.batch_invariant:
        return f"the backend {backend.name!r} is not known to be invariant"
    if model.runner_type != "generate":
        return "pooling runs in torch"
    if model.supports_multimodal_inputs:
        return "part of its image or audio encoder runs in torch"
    return None if fused and not why_unfused(model.hf_config) else "it keeps vLLM's forward"
