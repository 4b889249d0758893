"""The families that vLLM cannot build on our ops.

These modules hold weights; the patcher adds a forward.
"""

from transformers import AutoConfig
from vllm import ModelRegistry
from vllm.transformers_utils.model_arch_config_convertor import MODEL_ARCH_CONFIG_CONVERTORS

from vllm_backend_models.definitions.configs import CONFIGS
from vllm_backend_models.definitions.mxfp4 import WidenedMxfp4
from vllm_backend_models.families import FAMILIES


def register_definitions() -> None:
    for config in CONFIGS:
        AutoConfig.register(config.model_type, config, exist_ok=True)
    MODEL_ARCH_CONFIG_CONVERTORS["gpt_oss"] = WidenedMxfp4
    for family in FAMILIES:
        for architecture in family.architectures if family.definition else ():
            ModelRegistry.register_model(architecture, f"{__name__}.{family.definition}")
