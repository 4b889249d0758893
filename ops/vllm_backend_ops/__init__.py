"""Device ops for language models, and the hooks through which a backend supplies them.

Importing this package registers the ops as `torch.ops.vllm_backend.*`. It needs only torch.
"""

from vllm_backend_ops import ops
from vllm_backend_ops.chunking import PerToken, compute_in_loop
from vllm_backend_ops.hooks import BackendError, Device, Memory, hookimpl

__all__ = ["BackendError", "Device", "Memory", "PerToken", "compute_in_loop", "hookimpl", "ops"]
