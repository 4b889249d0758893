"""The public names for SmoothQuant, by which a vendor's code can tell a quantized layer."""

from vllm_backend_plugin.weights.schemes.smoothquant import (
    SmoothQuantConfig,
    is_per_token_smoothquant,
    is_smoothquant,
)

__all__ = ["SmoothQuantConfig", "is_per_token_smoothquant", "is_smoothquant"]
