"""Fits vLLM's use of torch's accelerator to the device that there is."""

import torch
from vllm.triton_utils import HAS_TRITON, tl
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_backend_plugin.patching import Method, PatchSet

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

NO_DEVICE_PATCHES = PatchSet(
    "vLLM frees pinned memory as an engine ends, which raises in a CPU-only build of torch."
)


@NO_DEVICE_PATCHES.wraps("torch.accelerator.empty_host_cache")
def _empty_host_cache(original: Method) -> None:
    if torch.accelerator.current_accelerator():
        original()
