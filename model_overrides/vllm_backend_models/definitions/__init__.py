"""The families that vLLM cannot build. These modules hold weights; the patcher adds a forward."""

from transformers import AutoConfig
from vllm import ModelRegistry

from vllm_backend_models.definitions.hunyuan_config import HunyuanConfig
from vllm_backend_models.families import FAMILIES


def register_definitions() -> None:
    AutoConfig.register(HunyuanConfig.model_type, HunyuanConfig, exist_ok=True)
    for family in FAMILIES:
        for architecture in family.architectures if family.definition else ():
            ModelRegistry.register_model(architecture, f"{__name__}.{family.definition}")
