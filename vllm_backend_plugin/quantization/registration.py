from functools import cache

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader import register_model_loader

from vllm_backend_plugin.quantization.config import METHOD
from vllm_backend_plugin.quantization.formats.detection import AnyFormatConfig
from vllm_backend_plugin.quantization.loader import LOAD_FORMAT, Int8Loader


@cache
def register_int8() -> None:
    register_quantization_config(METHOD)(AnyFormatConfig)
    register_model_loader(LOAD_FORMAT)(Int8Loader)
