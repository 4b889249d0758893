"""Tells which format a checkpoint's settings describe."""

from typing import Any, Self

from pydantic import ValidationError

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.system.errors import describe_fields
from vllm_backend_plugin.weights.schemes.auto_round import AutoRoundConfig
from vllm_backend_plugin.weights.schemes.awq import AwqConfig
from vllm_backend_plugin.weights.schemes.config import (
    METHOD,
    METHOD_4_BITS,
    METHODS,
    QuantizedConfig,
    UnsupportedSchemeError,
)
from vllm_backend_plugin.weights.schemes.fp8 import Fp8Config
from vllm_backend_plugin.weights.schemes.gptq import GptqConfig
from vllm_backend_plugin.weights.schemes.mlu import WeightOnlyConfig, unknown_keys
from vllm_backend_plugin.weights.schemes.modelopt import ModelOptConfig, drop_cache_settings
from vllm_backend_plugin.weights.schemes.mxfp4 import Mxfp4Config
from vllm_backend_plugin.weights.schemes.smoothquant import (
    PLAIN,
    GroupedSmoothQuantConfig,
    SmoothQuantConfig,
)

SIDE_FILE = "quantize_config.json"
_BY_METHOD: dict[str, type[QuantizedConfig]] = {
    "gptq": GptqConfig,
    "awq": AwqConfig,
    "fp8": Fp8Config,
    "auto-round": AutoRoundConfig,
    **dict.fromkeys(ModelOptConfig.flags, ModelOptConfig),
}
FLAGS_FOR_STORED = frozenset(
    ["compressed-tensors", *Mxfp4Config.flags, *(f for c in _BY_METHOD.values() for f in c.flags)]
)
"""The values of `--quantization` that only say what a checkpoint is."""


def read_settings(settings: dict[str, Any], file: str) -> QuantizedConfig:
    try:
        return _config_class(settings).from_config(settings)
    except (KeyError, TypeError, AttributeError, ValidationError) as error:
        fault = describe_fields(error) if isinstance(error, ValidationError) else repr(error)
        message = f"its quantization settings are incomplete ({fault}). Correct them."
    except ValueError as error:
        message = str(error)
    raise RefusalError(f"{file}: {message}")


def read_as_asked(settings: dict[str, Any], file: str, flag: str | None) -> QuantizedConfig:
    """Reads the settings, and refuses a checkpoint that is not what `--quantization` asks for."""
    require_as_asked(config := read_settings(settings, file), file, flag)
    return config


def require_as_asked(config: QuantizedConfig, file: str, flag: str | None) -> None:
    if flag == METHOD_4_BITS and config.weight_bits != 4:
        raise RefusalError(
            f"{file}: the checkpoint is in {config.weight_bits} bits already. Leave out "
            f"--quantization, or give {METHOD_4_BITS} the float checkpoint."
        )
    if flag not in (None, *METHODS, *config.flags):
        raise RefusalError(
            f"{file}: the checkpoint is quantized, but not by {flag}. Leave out --quantization."
        )


def _config_class(settings: dict[str, Any]) -> type[QuantizedConfig]:
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        # Its library takes long to import, which other starts should not pay for.
        from vllm_backend_plugin.weights.schemes import compressed_tensors

        return compressed_tensors.CompressedTensorsConfig
    if method == "gguf":
        from vllm_backend_plugin.weights.schemes.gguf import GgufConfig

        return GgufConfig
    if method in _BY_METHOD:
        return _BY_METHOD[method]
    if not method and "desc_act" in settings:  # AutoGPTQ's side files name no method.
        return GptqConfig
    if method == "weightonly" or settings.get("quant_mode") == "WeightOnly":
        return WeightOnlyConfig
    if method == METHOD or "quant_mode" in settings:
        is_plain = settings.get("quant_mode", PLAIN) == PLAIN
        in_groups = is_plain and settings.get("group_size") not in (None, 1)
        return GroupedSmoothQuantConfig if in_groups else SmoothQuantConfig
    # vllm-mlu needs no other key for WeightOnly. GPTQ's and AWQ's settings have many more.
    if not method and "bits" in settings and not unknown_keys(settings):
        return WeightOnlyConfig
    raise UnsupportedSchemeError(f"{method or 'its'} quantization")


class AnyFormatConfig(SmoothQuantConfig):
    """The config registered as `smoothquant`. It reads or refuses every quantized checkpoint."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str:
        folder = getattr(hf_config, "name_or_path", "")
        file = f"{folder}/config.json" if folder else "config.json"
        if isinstance(read_as_asked(hf_quant_cfg, file, user_quant), ModelOptConfig):
            drop_cache_settings(getattr(hf_config, "quantization_config", {}))
        return METHOD

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return read_settings(config, "config.json")


class PendingConfig(SmoothQuantConfig):
    """Stands in for vLLM's own reader of a side file, until the platform has read that."""

    @staticmethod
    def get_config_filenames() -> list[str]:
        return ["/config.json"]  # With none, vLLM would take fp8 or mxfp4 as an order to quantize.

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()


class FourBitConfig(AnyFormatConfig):
    """The config registered as `smoothquant_w4a8`, made for a float model that is to get 4 bits."""

    def __init__(self) -> None:
        super().__init__(weight_bits=4)
