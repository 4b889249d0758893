"""Chooses the quantized weights that a start serves, and converts a float model if it has to."""

import functools
import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader import register_model_loader
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

from vllm_backend_errors import RefusalError
from vllm_backend_models.families.gpt_oss.mxfp4 import has_mxfp4_experts
from vllm_backend_plugin.conversion.child import convert_in_child
from vllm_backend_plugin.conversion.recipe import USUAL_ROTATION, WIDE_ROTATION, Recipe
from vllm_backend_plugin.conversion.report import Accuracy
from vllm_backend_plugin.conversion.source import Source
from vllm_backend_plugin.weights import cache, float_loader
from vllm_backend_plugin.weights.cache.digests import file_digest
from vllm_backend_plugin.weights.loader import LOAD_FORMAT, QuantizedLoader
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
from vllm_backend_plugin.weights.sources.hub import short_name

logger = init_logger(f"vllm.{__name__}")


def adopt_unseen_settings(config: VllmConfig) -> None:
    """Reads the settings that vLLM has not found in the config: a side file's, or GPT-OSS's."""
    model = config.model_config
    if config.load_config.load_format == LOAD_FORMAT or model.model_arch_config.quantization_config:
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
    """Shows a quantized checkpoint's headers to its config, and refuses what they give away."""
    try:
        mlx.refuse_by_tensors(checkpoint.headers)
        require_float_routers(config.model_config, checkpoint.headers)
        config.quant_config.examine(checkpoint.headers)
    except RefusalError as error:
        raise RefusalError(f"{checkpoint.folder}: {error}") from None


def is_to_be_converted(config: VllmConfig) -> bool:
    """Tells whether quantizing is asked of a float checkpoint."""
    return config.quant_config is not None and _stored_settings(config.model_config) is None


def is_converted(config: VllmConfig, checkpoint: Checkpoint) -> bool:
    return cache.is_known(_key(config, checkpoint))


def prepare_quantized(config: VllmConfig, checkpoint: Checkpoint, options: dict[str, Any]) -> None:
    """Points vLLM at the quantized weights. `options` are the loader's, to read `checkpoint`."""
    model, load = config.model_config, config.load_config
    if (settings := _stored_settings(model)) is None:
        fill = partial(_convert, Source.of(config), _recipe(config))
        # A worker that has packed the int8 tensors before never reads them here.
        entry = cache.provide(_key(config, checkpoint), fill, check_int8=False)
        logger.info("The int%d weights are in %s.", _recipe(config).bits, entry)
        settings = json.loads((entry / "config.json").read_text())["quantization_config"]
        config.quant_config = detection.read_settings(settings, str(entry / "config.json"))
        if config.quant_config.table_scheme():  # vLLM unties a source that stores its table twice.
            model.hf_config.tie_word_embeddings = model.hf_text_config.tie_word_embeddings = True
        options = {"entry": str(entry)}
    else:
        examine_checkpoint(config, checkpoint)
    load.load_format, load.model_loader_extra_config = LOAD_FORMAT, options | {"share": True}
    _tell_accuracy(model, settings, weight_bits(config))


def weight_bits(config: VllmConfig) -> int:
    return getattr(config.quant_config, "weight_bits", 8)


def _recipe(config: VllmConfig) -> Recipe:
    ranks, bits = config.parallel_config.tensor_parallel_size, weight_bits(config)
    rotation = WIDE_ROTATION if bits == 8 else USUAL_ROTATION
    return Recipe(ranks=ranks, bits=bits, largest_rotation=rotation)


def _stored_settings(model: ModelConfig) -> dict[str, Any] | None:
    settings = model.model_arch_config.quantization_config or _side_file(model)
    return {"quant_method": "mxfp4"} if settings is None and _keeps_mxfp4(model) else settings


def _keeps_mxfp4(model: ModelConfig) -> bool:
    """Asked for one of our own formats, it is widened and converted like a float model."""
    return has_mxfp4_experts(model.hf_config) and model.quantization not in METHODS


def _side_file(model: ModelConfig) -> dict[str, Any] | None:
    if not file_or_path_exists(model.model, detection.SIDE_FILE, model.revision):
        return None
    try:
        return get_hf_file_to_dict(detection.SIDE_FILE, model.model, model.revision)
    except ValueError as error:
        file = f"{model.model}/{detection.SIDE_FILE}"
        raise RefusalError(f"{file} is not valid JSON ({error}). Correct it.") from None


def _key(config: VllmConfig, checkpoint: Checkpoint) -> cache.Key:
    source, recipe = Source.of(config), _recipe(config)
    # The files stand for the model, which has another name and no revision when vLLM is offline.
    own_tokenizer = source.tokenizer in (None, source.model)
    maths = replace(
        source,
        model="",
        revision=None,
        tokenizer=None if own_tokenizer else short_name(source.tokenizer or ""),
        tokenizer_revision=None if own_tokenizer else source.tokenizer_revision,
        load_format="",
        download_dir=None,
    )
    # --hf-config-path names the config that is obeyed, and --hf-overrides is among the maths.
    configs = _config_files(Path(source.hf_config_path)) if source.hf_config_path else []
    settings = asdict(maths), asdict(recipe), list(map(file_digest, configs))
    files = [*checkpoint.files, *_config_files(checkpoint.folder)]
    return cache.Key("converted", short_name(source.model), files[0], files, settings=settings)


def _config_files(folder: Path) -> list[Path]:
    return [*folder.glob("config.json"), *folder.glob("params.json")]


def _convert(source: Source, recipe: Recipe, folder: Path) -> None:
    logger.info("Quantizing %s to int%d. Later starts will skip this.", source.model, recipe.bits)
    convert_in_child(
        source,
        folder,
        ranks=recipe.ranks,
        bits=recipe.bits,
        largest_rotation=recipe.largest_rotation,
    )


def _tell_accuracy(model: ModelConfig, settings: dict[str, Any], bits: int) -> None:
    if (accuracy := Accuracy.stored_in(settings)) is None:
        return
    if warning := accuracy.warning(model.model, bits):
        logger.warning("%s", warning)
    else:
        logger.info("In int%d, the %s was %.4f.", bits, accuracy.name, accuracy.value)


@functools.cache
def register_formats() -> None:
    register_model_loader(float_loader.FLOAT_LOAD_FORMAT)(float_loader.CheckpointLoader)
    register_quantization_config(METHOD)(detection.AnyFormatConfig)
    register_quantization_config(METHOD_4_BITS)(detection.FourBitConfig)
    for flag in detection.FLAGS_FOR_STORED:
        register_quantization_config(flag)(detection.PendingConfig)
    register_model_loader(LOAD_FORMAT)(QuantizedLoader)
