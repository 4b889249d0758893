"""Takes back those of vLLM's shims for a CPU that a device with its own memory cannot have."""

import torch
from vllm.triton_utils import HAS_TRITON, tl
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_backend_plugin.patching import PatchSet

DEVICE_PATCHES = PatchSet(
    "vLLM's CPU runner turns streams and barriers into no-ops, and leaves copies on the host.", None
)

# The worker imports this module before those shims, so these are still the originals.
DEVICE_PATCHES.sets("vllm.utils.torch_utils.__dict__", "async_tensor_h2d", async_tensor_h2d)
for _name in "Event", "Stream":
    DEVICE_PATCHES.sets("torch.__dict__", _name, getattr(torch, _name))
for _name in "Event", "Stream", "set_stream", "current_stream", "stream":
    DEVICE_PATCHES.sets("torch.cuda.__dict__", _name, getattr(torch.cuda, _name))
for _name in "set_stream", "current_stream", "synchronize":
    DEVICE_PATCHES.sets("torch.accelerator.__dict__", _name, getattr(torch.accelerator, _name))
if HAS_TRITON:  # Or kernels would be compiled without their barriers.
    DEVICE_PATCHES.sets("triton.language.__dict__", "debug_barrier", tl.debug_barrier)
