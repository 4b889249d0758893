"""Gets a model's int8 weights ready before any worker starts, where no timeout is ticking."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from blake3 import blake3
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

from vllm_backend_plugin.quantization import cache
from vllm_backend_plugin.quantization.config import METHOD
from vllm_backend_plugin.quantization.conversion.child import convert_in_child
from vllm_backend_plugin.quantization.conversion.recipe import CALIBRATION_TEXT, Recipe
from vllm_backend_plugin.quantization.conversion.report import MEASURED, warning_for
from vllm_backend_plugin.quantization.conversion.source import Source
from vllm_backend_plugin.quantization.files import weight_files, with_config
from vllm_backend_plugin.quantization.formats.detection import SIDE_FILE, read_settings
from vllm_backend_plugin.quantization.formats.smoothquant import FORMAT_VERSION
from vllm_backend_plugin.quantization.loader import LOAD_FORMAT

logger = init_logger(f"vllm.{__name__}")


def prepare_int8(config: VllmConfig) -> None:
    model, load = config.model_config, config.load_config
    if load.load_format == LOAD_FORMAT:
        return
    settings = model.model_arch_config.quantization_config or adopt_side_file(config)
    if config.quant_config is None:
        return
    loader = get_model_loader(load)
    if type(loader) is not DefaultModelLoader or load.model_loader_extra_config:
        raise ValueError(
            f"Int8 models cannot be read with --load-format {load.load_format}, or with "
            "--model-loader-extra-config. Leave that out."
        )
    files = weight_files(loader, model.model, model.revision)
    if settings:
        options = {"load_format": load.load_format}
    else:
        entry = _converted(config, files)
        settings = json.loads((entry / "config.json").read_text())["quantization_config"]
        config.quant_config = read_settings(settings, str(entry / "config.json"))
        options = {"entry": str(entry)}
    load.load_format, load.model_loader_extra_config = LOAD_FORMAT, options | {"share": True}
    _tell_accuracy(model, settings)


def adopt_side_file(config: VllmConfig) -> dict[str, Any] | None:
    """vLLM looks for a checkpoint's settings only in config.json."""
    model = config.model_config
    if not file_or_path_exists(model.model, SIDE_FILE, model.revision):
        return None
    file = f"{model.model}/{SIDE_FILE}"
    try:
        settings = get_hf_file_to_dict(SIDE_FILE, model.model, model.revision)
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON ({error}). Correct it.") from None
    config.quant_config, model.quantization = read_settings(settings, file), METHOD
    return settings


def _converted(config: VllmConfig, files: list[Path]) -> Path:
    source, ranks = Source.of(config), config.parallel_config.tensor_parallel_size
    settings = {
        "source": asdict(source),
        "recipe": [FORMAT_VERSION, asdict(Recipe(ranks=ranks))],
        "text": blake3(CALIBRATION_TEXT.read_bytes()).hexdigest(),
    }
    name = cache.entry_name(source.model, with_config(files), settings)
    entry = cache.provide(name, partial(_convert, source, ranks))
    logger.info("The int8 weights are in %s.", entry)
    return entry


def _convert(source: Source, ranks: int, folder: Path) -> None:
    logger.info("Quantizing %s to int8. Later starts will skip this.", source.model)
    convert_in_child(source, folder, ranks)


def _tell_accuracy(model: ModelConfig, settings: dict[str, Any]) -> None:
    if (kl := settings.get(MEASURED)) is None:
        return
    if warning := warning_for(model.model, kl):
        logger.warning("%s", warning)
    else:
        logger.info("In int8, the mean KL from the float model was %.4f.", kl)
