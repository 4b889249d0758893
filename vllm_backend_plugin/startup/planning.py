"""Makes the load plan. This is the one place where start-up writes it into vLLM's config."""

import json
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger

from vllm_backend_plugin.conversion.report import Accuracy
from vllm_backend_plugin.startup import schemes
from vllm_backend_plugin.startup.conversions import conversion_folder
from vllm_backend_plugin.startup.verdict import Verdict, reads_checkpoint
from vllm_backend_plugin.weights.plan import LoadPlan
from vllm_backend_plugin.weights.schemes.detection import read_settings
from vllm_backend_plugin.weights.sources import hub

logger = init_logger(f"vllm.{__name__}")


def prepare_weights(config: VllmConfig) -> None:
    """Checks, downloads and converts the weights, and sets the load plan, once per config."""
    if reads_checkpoint(config.load_config):
        _apply_plan(config, _make_plan(config))


def _make_plan(config: VllmConfig) -> LoadPlan:
    model, verdict = config.model_config, Verdict(config)
    verdict.require_servable()
    checkpoint = verdict.checkpoint or hub.download_checkpoint(
        model.model, model.revision, verdict.load
    )
    if schemes.is_to_be_converted(config):
        folder = conversion_folder(config, checkpoint, verdict.load.load_format)
        return LoadPlan(quantized=True, conversion=folder, uses_cache=True)
    quantized = config.quant_config is not None
    if quantized and not verdict.checkpoint:  # The verdict could not look inside it.
        schemes.examine_checkpoint(config, checkpoint)
    files = tuple(checkpoint.files)
    return LoadPlan(quantized, verdict.load.load_format, model.model, files, uses_cache=quantized)


def _apply_plan(config: VllmConfig, plan: LoadPlan) -> None:
    model, load = config.model_config, config.load_config
    if plan.conversion:
        file = plan.conversion / "config.json"
        settings = json.loads(file.read_text())["quantization_config"]
        config.quant_config = read_settings(settings, str(file))
        if config.quant_config.table_scheme():  # vLLM unties a source that stores its table twice.
            model.hf_config.tie_word_embeddings = model.hf_text_config.tie_word_embeddings = True
    else:
        settings = schemes.stored_settings(model) if plan.quantized else None
    for field, value in plan.engine_arguments(load.model_loader_extra_config).items():
        setattr(load, field, value)
    if settings:
        _log_accuracy(model, settings, schemes.weight_bits(config))


def _log_accuracy(model: ModelConfig, settings: dict[str, Any], bits: int) -> None:
    if (accuracy := Accuracy.stored_in(settings)) is None:
        return
    if warning := accuracy.warning(model.model, bits):
        logger.warning("%s", warning)
    else:
        logger.info("In int%d, the %s was %.4f.", bits, accuracy.name, accuracy.value)
