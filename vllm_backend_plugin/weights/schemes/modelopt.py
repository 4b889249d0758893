"""NVFP4 and fp8, alone or mixed, as NVIDIA's ModelOpt exports them."""

from typing import Any, Self

from torch import Tensor

from vllm_backend_ops.formats.nvfp4 import GROUP
from vllm_backend_plugin.weights.schemes.config import UnsupportedSchemeError
from vllm_backend_plugin.weights.schemes.fp8 import UNUSED_PARTS, Fp8Storage
from vllm_backend_plugin.weights.schemes.inferred import InferredConfig
from vllm_backend_plugin.weights.schemes.nvfp4 import Nvfp4Storage
from vllm_backend_plugin.weights.schemes.storage import Storage
from vllm_backend_plugin.weights.sources.files import Headers

_NVFP4 = Nvfp4Storage("weight", "weight_scale_2")
_STORAGES = {"NVFP4": _NVFP4, "W4A16_NVFP4": _NVFP4, "FP8": Fp8Storage()}


class ModelOptConfig(InferredConfig):
    flags = "modelopt", "modelopt_fp4", "modelopt_mixed"

    def __init__(self, default: Storage | None, by_module: dict[str, Storage]) -> None:
        """A module in `by_module` stands for all the linears in it."""
        super().__init__(default)
        self._by_module = by_module
        self.weight_bits = 4 if _NVFP4 in (default, *by_module.values()) else 8

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = config.get("quantization", config)  # as in hf_quant_config.json
        if config["quant_algo"] != "MIXED_PRECISION":
            return cls(_storage(config), {})
        return cls(None, {name: _storage(own) for name, own in config["quantized_layers"].items()})

    def storage_of(self, module: str) -> Storage | None:
        while module and module not in self._by_module:
            module = module.rpartition(".")[0]
        return self._by_module.get(module, self._storage)

    def examine(self, headers: Headers) -> None:
        if scaled := next((name for name in headers if name.endswith(".pre_quant_scale")), None):
            raise UnsupportedSchemeError(f"ModelOpt's scaled inputs, such as {scaled}")
        super().examine(headers)

    def translated(self, name: str, tensor: Tensor) -> tuple[str, Tensor] | None:
        return None if name.rpartition(".")[2] in UNUSED_PARTS else (name, tensor)


def drop_cache_settings(config: dict[str, Any]) -> None:
    """vLLM would take them as a request for an fp8 KV cache, for which we have no kernels."""
    for settings in (config, config.get("quantization", {})):
        for key in ("kv_cache_scheme", "kv_cache_quant_algo"):
            settings.pop(key, None)


def _storage(settings: dict[str, Any]) -> Storage:
    if not (storage := _STORAGES.get(algorithm := settings["quant_algo"])):
        raise UnsupportedSchemeError(f"ModelOpt with quant_algo {algorithm!r}")
    if storage == _NVFP4 and (size := settings.get("group_size") or GROUP) != GROUP:
        raise UnsupportedSchemeError(f"NVFP4 in groups of {size}")
    return storage
