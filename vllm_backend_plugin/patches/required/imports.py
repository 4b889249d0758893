"""Spares `vllm serve` an import that it has no use for."""

from vllm_backend_plugin.patching import PatchSet

IMPORT_PATCHES = PatchSet(
    "vLLM imports b12x's GPU kernels, and CUTLASS, wherever they are installed.", None
)
IMPORT_PATCHES.sets("sys.modules", "b12x", None)
