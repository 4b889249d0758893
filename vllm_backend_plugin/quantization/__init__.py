"""SmoothQuant W8A8: the checkpoint format, its layers, and the conversion of float models."""

from vllm_backend_plugin.quantization.config import (
    SmoothQuantConfig,
    is_per_token_smoothquant,
    is_smoothquant,
)

__all__ = ["SmoothQuantConfig", "is_per_token_smoothquant", "is_smoothquant"]
