"""Tells how a checkpoint is quantized, or whether it is a float one that is to be converted."""

import functools
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader import register_model_loader
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

from vllm_backend_errors import RefusalError
from vllm_backend_models.families.gpt_oss.mxfp4 import has_mxfp4_experts
from vllm_backend_plugin.weights import float_loader
from vllm_backend_plugin.weights.loader import QuantizedLoader
from vllm_backend_plugin.weights.plan import FLOAT_LOADER, QUANTIZED_LOADER, plan_of
from vllm_backend_plugin.weights.schemes import detection, mlx
from vllm_backend_plugin.weights.schemes.config import (
    METHOD,
    METHOD_4_BITS,
    METHODS,
    UnsupportedSchemeError,
)
from vllm_backend_plugin.weights.schemes.mxfp4 import Mxfp4Config
from vllm_backend_plugin.weights.schemes.routers import require_float_routers
from vllm_backend_plugin.weights.sources.files import NAMINGS, Checkpoint

logger = init_logger(f"vllm.{__name__}")


@functools.cache
def register_formats() -> None:
    """Gives vLLM our loaders, and our readers of quantization settings."""
    register_model_loader(FLOAT_LOADER)(float_loader.CheckpointLoader)
    register_quantization_config(METHOD)(detection.AnyFormatConfig)
    register_quantization_config(METHOD_4_BITS)(detection.FourBitConfig)
    for flag in detection.FLAGS_FOR_STORED:
        register_quantization_config(flag)(detection.PendingConfig)
    register_model_loader(QUANTIZED_LOADER)(QuantizedLoader)


def adopt_unseen_settings(config: VllmConfig) -> None:
    """Reads the settings that vLLM has not found in the config: a side file's, or GPT-OSS's."""
    model = config.model_config
    if plan_of(config.load_config) or model.model_arch_config.quantization_config:
        return
    if (settings := _side_file(model)) is not None:
        file = f"{model.model}/{detection.SIDE_FILE}"
        config.quant_config = detection.read_as_asked(settings, file, model.quantization)
        model.quantization = METHOD
    elif _keeps_mxfp4(model) and not model.quantization and (flag := _flag_for_floats(config)):
        logger.warning("%s needs floats, so the MXFP4 experts are widened to 16 bits.", flag)
        model.hf_config.mxfp4_experts = False
    elif _keeps_mxfp4(model):
        config.quant_config = Mxfp4Config()
        file = f"{model.model}/config.json"
        detection.require_as_asked(config.quant_config, file, model.quantization)
        model.quantization = Mxfp4Config.flags[0]
    elif model.quantization not in (None, *METHODS):
        raise UnsupportedSchemeError(f"{model.quantization} quantization of a float checkpoint")


def _flag_for_floats(config: VllmConfig) -> str | None:
    load, lora = config.load_config, config.lora_config
    flags = {
        "--enable-lora-embedding-modules": lora and lora.enable_embedding_modules,
        "--load-format": load.load_format not in ("auto", *NAMINGS),
        "--model-loader-extra-config": load.model_loader_extra_config,
    }
    return next((flag for flag, is_set in flags.items() if is_set), None)


def examine_checkpoint(config: VllmConfig, checkpoint: Checkpoint) -> None:
    """Checks a quantized checkpoint's tensor headers, and passes them to its quant config."""
    try:
        mlx.refuse_by_tensors(checkpoint.headers)
        require_float_routers(config.model_config, checkpoint.headers)
        config.quant_config.examine(checkpoint.headers)
    except RefusalError as error:
        raise RefusalError(f"{checkpoint.folder}: {error}") from None


def is_to_be_converted(config: VllmConfig) -> bool:
    """Tells whether quantizing is asked of a float checkpoint."""
    return config.quant_config is not None and stored_settings(config.model_config) is None


def weight_bits(config: VllmConfig) -> int:
    return getattr(config.quant_config, "weight_bits", 8)


def stored_settings(model: ModelConfig) -> dict[str, Any] | None:
    """Returns the checkpoint's own quantization settings, or None for a float one."""
    settings = model.model_arch_config.quantization_config or _side_file(model)
    return {"quant_method": "mxfp4"} if settings is None and _keeps_mxfp4(model) else settings


def _keeps_mxfp4(model: ModelConfig) -> bool:
    """Tells whether MXFP4 experts stay as stored. For our formats they are widened first."""
    return has_mxfp4_experts(model.hf_config) and model.quantization not in METHODS


def _side_file(model: ModelConfig) -> dict[str, Any] | None:
    if not file_or_path_exists(model.model, detection.SIDE_FILE, model.revision):
        return None
    try:
        return get_hf_file_to_dict(detection.SIDE_FILE, model.model, model.revision)
    except ValueError as error:
        file = f"{model.model}/{detection.SIDE_FILE}"
        raise RefusalError(f"{file} is not valid JSON ({error}). Correct it.") from None
