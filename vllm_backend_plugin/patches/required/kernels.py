"""Keeps a worker on our kernels and our memory, where vLLM has no hook for that."""

from typing import Any

import torch
from torch import Tensor, nn

from vllm_backend_models.layers.registration import on_rows
from vllm_backend_ops import ops
from vllm_backend_plugin.patching import PatchSet
from vllm_backend_plugin.runtime.kv_memory import cache_memory

LINEAR_PATCHES = PatchSet("vLLM has no hook for the kernel of unquantized linears.", "worker")
INVARIANCE_PATCHES = PatchSet(
    "vLLM's batch-invariant mode puts Triton kernels behind torch's ops.", "worker"
)
KV_MEMORY_PATCHES = PatchSet(
    "vLLM puts the KV cache on the host, and touches every page of it at start-up.", "worker"
)


@LINEAR_PATCHES.replaces("vllm.model_executor.layers.linear.UnquantizedLinearMethod.apply")
@LINEAR_PATCHES.replaces(
    "vllm.model_executor.layers.vocab_parallel_embedding.UnquantizedEmbeddingMethod.apply"
)
def _linear(self: Any, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return on_rows(ops.linear, x, layer.weight, bias)


@INVARIANCE_PATCHES.replaces(
    "vllm.model_executor.determinism.batch_invariant.init_batch_invariance"
)
def _keep_our_kernels() -> None:
    """Does nothing, since our kernels are always batch-invariant."""


@KV_MEMORY_PATCHES.replaces("vllm.v1.worker.utils._allocate_kv_cache_buffer")
def _allocate_cache(raw_size: int, device: torch.device) -> Tensor:
    return cache_memory(raw_size)
