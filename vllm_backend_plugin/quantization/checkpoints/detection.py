"""Tells which format a checkpoint's settings describe."""

from typing import Any

from pydantic import ValidationError

from vllm_backend_plugin.quantization.checkpoints.config import (
    METHOD,
    METHOD_4_BITS,
    QuantizedConfig,
    UnsupportedSchemeError,
)
from vllm_backend_plugin.quantization.checkpoints.mlu import WeightOnlyConfig, unknown_keys
from vllm_backend_plugin.quantization.checkpoints.smoothquant import SmoothQuantConfig
from vllm_backend_plugin.system.errors import cause_of

SIDE_FILE = "quantize_config.json"


def read_settings(settings: dict[str, Any], file: str) -> QuantizedConfig:
    try:
        return _format(settings).from_config(settings)
    except (KeyError, TypeError, AttributeError, ValidationError) as error:
        fault = cause_of(error) if isinstance(error, ValidationError) else repr(error)
        message = f"its quantization settings are incomplete ({fault}). Correct them."
    except ValueError as error:
        message = str(error)
    raise ValueError(f"{file}: {message}")


def read_as_asked(settings: dict[str, Any], file: str, flag: str | None) -> QuantizedConfig:
    """Also refuses a checkpoint that is not what `--quantization` asks for."""
    if (config := read_settings(settings, file)).weight_bits != 4 and flag == METHOD_4_BITS:
        raise ValueError(
            f"{file}: the checkpoint is in int8 already. Leave out --quantization, or give "
            f"{METHOD_4_BITS} the float checkpoint."
        )
    return config


def _format(settings: dict[str, Any]) -> type[QuantizedConfig]:
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        # Its library takes long to import, which other starts should not pay for.
        from vllm_backend_plugin.quantization.checkpoints import compressed_tensors

        return compressed_tensors.CompressedTensorsConfig
    if method == "gguf":
        from vllm_backend_plugin.quantization.checkpoints.gguf import GgufConfig

        return GgufConfig
    if method == "weightonly" or settings.get("quant_mode") == "WeightOnly":
        return WeightOnlyConfig
    if method == METHOD or "quant_mode" in settings:
        return SmoothQuantConfig
    # vllm-mlu needs no other key for WeightOnly. GPTQ's and AWQ's settings have many more.
    if not method and "bits" in settings and not unknown_keys(settings):
        return WeightOnlyConfig
    raise UnsupportedSchemeError(f"{method or 'its'} quantization")


class AnyFormatConfig(SmoothQuantConfig):
    """What vLLM knows as `smoothquant`. It claims every quantized checkpoint, to read or refuse."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str:
        folder = getattr(hf_config, "name_or_path", "")
        file = f"{folder}/config.json" if folder else "config.json"
        read_as_asked(hf_quant_cfg, file, user_quant)
        return METHOD

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return read_settings(config, "config.json")


class FourBitConfig(AnyFormatConfig):
    """What vLLM knows as `smoothquant_w4a8`, and makes for a float model that is to get 4 bits."""

    def __init__(self) -> None:
        super().__init__(weight_bits=4)
