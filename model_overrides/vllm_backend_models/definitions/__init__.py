"""The families that vLLM cannot build on our ops.

These modules hold weights; the patcher adds a forward.
"""

from transformers import AutoConfig
from vllm import ModelRegistry
from vllm.transformers_utils.model_arch_config_convertor import MODEL_ARCH_CONFIG_CONVERTORS

from vllm_backend_models.definitions.configs import CONFIGS
from vllm_backend_models.definitions.readers import READERS
from vllm_backend_models.families import FAMILIES


def register_definitions(replace: bool) -> None:
    """Without `replace`, only the architectures that vLLM lacks."""
    for config in CONFIGS:
        AutoConfig.register(config.model_type, config, exist_ok=True)
    MODEL_ARCH_CONFIG_CONVERTORS.update(
        {name: reader for name, reader in READERS.items() if replace or name != "gpt_oss"}
    )
    known = set() if replace else set(ModelRegistry.get_supported_archs())
    for family in FAMILIES:
        for architecture in set(family.architectures if family.definition else ()) - known:
            ModelRegistry.register_model(architecture, f"{__name__}.{family.definition}")
