"""Makes the families' classes and configs known to vLLM and to transformers."""

from collections.abc import Sequence
from typing import Any

from transformers import AutoConfig
from vllm import ModelRegistry
from vllm.transformers_utils import model_arch_config_convertor as convertors

from vllm_backend_models.families import FAMILIES
from vllm_backend_models.spec import Family
from vllm_backend_plugin.patching import PatchSet


class _AmendingConvertor(convertors.ModelArchConfigConvertorBase):
    def get_architectures(self) -> list[str]:
        """Amends the config first. This is the earliest call that vLLM makes on one."""
        config: Any = self.hf_config
        for family in FAMILIES:
            if amend := family.amend_config.get(config.model_type):
                amend(config)
        return super().get_architectures()


def config_patches(families: Sequence[Family]) -> PatchSet:
    patches = PatchSet(
        "vLLM has no hook for amending a config, or for one with no model_type.", None
    )
    for family in families:
        for model_type in family.amend_config:
            table = f"{convertors.__name__}.MODEL_ARCH_CONFIG_CONVERTORS"
            patches.sets(table, model_type, _AmendingConvertor)
        for architecture in family.config_class.implied_by if family.config_class else ():
            table = "vllm.transformers_utils.config._ARCHITECTURE_TO_MODEL_TYPE"
            patches.sets(table, architecture, family.config_class.model_type)
    return patches


def register_families(replace: bool) -> None:
    """Registers the families. Without `replace`, vLLM keeps the architectures that it has."""
    known = set() if replace else set(ModelRegistry.get_supported_archs())
    families = [family for family in FAMILIES if not known.issuperset(family.architectures)]
    config_patches(families).apply()
    for family in families:
        if config := family.config_class:
            AutoConfig.register(config.model_type, config, exist_ok=True)
        for architecture in set(family.architectures if family.definition else ()) - known:
            reranker = (
                architecture.endswith("SequenceClassification") and family.reranker_definition
            )
            ModelRegistry.register_model(architecture, reranker or family.definition)
