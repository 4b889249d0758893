from functools import cache

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader import register_model_loader

from vllm_backend_plugin.quantization.config import METHOD, SmoothQuantConfig
from vllm_backend_plugin.quantization.loader import LOAD_FORMAT, SmoothQuantLoader


@cache
def register_smoothquant() -> None:
    register_quantization_config(METHOD)(SmoothQuantConfig)
    register_model_loader(LOAD_FORMAT)(SmoothQuantLoader)
