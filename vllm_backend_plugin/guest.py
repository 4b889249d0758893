"""What the plugin does where another platform is active: vLLM's CUDA one, or a vendor's.

It offers the SmoothQuant format and the architectures that vLLM lacks. Naming a backend in
VBP_BACKEND puts the other families on the fused decoder too.
"""

from functools import cache
from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config

from vllm_backend_errors import RefusalError
from vllm_backend_ops.registry import compute_on, requested_backend
from vllm_backend_plugin.patches.required.families import register_families
from vllm_backend_plugin.patches.required.guest import GUEST_PATCHES
from vllm_backend_plugin.patches.upstream_fixes.model_config import CONFIG_PATCHES
from vllm_backend_plugin.patches.upstream_fixes.speech.whisper import WHISPER_PATCHES
from vllm_backend_plugin.weights.schemes.config import METHOD
from vllm_backend_plugin.weights.schemes.detection import read_settings
from vllm_backend_plugin.weights.schemes.smoothquant import SmoothQuantConfig


class StoredOnlyConfig(SmoothQuantConfig):
    """Loads only stored SmoothQuant checkpoints, and leaves other formats to the platform."""

    def __init__(self) -> None:
        raise RefusalError(
            "On this platform, --quantization smoothquant cannot convert a float model. Run "
            "`VBP_BACKEND=cpu vllm-backend quantize` on it, and serve the result."
        )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return read_settings(config, "config.json")


@cache
def join(device_type: str) -> None:
    """Registers our format, families and patches with another platform."""
    compute_on(device_type)
    register_quantization_config(METHOD)(StoredOnlyConfig)
    register_families(replace=requested_backend() != "auto")
    GUEST_PATCHES.apply()
    WHISPER_PATCHES.apply()
    if requested_backend() != "auto":
        CONFIG_PATCHES.apply()
