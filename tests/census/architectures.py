"""The text-generating architectures that both vLLM and transformers know, and their tiny configs."""

import transformers
from transformers.models.auto import modeling_auto
from vllm.model_executor.models import registry

from support.shrinking import shrunk

# What a default config lacks, or has in a form that no published one does. By `model_type`.
AMENDMENTS = {}


def architectures():
    tables = "TEXT_GENERATION", "MULTIMODAL", "TRANSFORMERS_SUPPORTED"
    vllms = {name for table in tables for name in getattr(registry, f"_{table}_MODELS")}
    generate = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
    return sorted(vllms & generate)


def tiny_config(architecture):
    config = getattr(transformers, architecture).config_class().to_dict()
    _amend(config, before=True)
    config = shrunk(config)
    _amend(config, before=False)
    return config


def _amend(config, before):
    for each in (config, config.get("text_config") or {}):
        if before:
            each.pop("per_layer_config", None)
        else:
            each.update(AMENDMENTS.get(each.get("model_type"), {}))
