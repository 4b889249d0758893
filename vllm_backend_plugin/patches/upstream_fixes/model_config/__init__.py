"""Patches of vLLM's `ModelConfig`, so that the model which it builds is the one asked for."""

from typing import Any

from transformers import PreTrainedConfig
from vllm.config import ModelConfig

from vllm_backend_models.families import find_family
from vllm_backend_plugin.patches.upstream_fixes.model_config.context_length import (
    fit_rotary_to_context,
    within_positions,
)
from vllm_backend_plugin.patches.upstream_fixes.model_config.fixed_choices import (
    add_implied_keys,
    refuse_unread_keys,
)
from vllm_backend_plugin.patches.upstream_fixes.model_config.long_contexts import within_memory
from vllm_backend_plugin.patches.upstream_fixes.model_config.overrides import (
    apply_rotary_overrides,
    rederive_after_overrides,
)
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.weights.schemes import mlx

CONFIG_PATCHES = PatchSet(
    "vLLM has no hook between reading a config and choosing the model's class and length. It "
    "drops parts of --hf-overrides and Qwen3's windows, and lets a context outrun its rotary."
)
_OWNER = "vllm.config.ModelConfig"
_apply_dict_overrides = ModelConfig._apply_dict_overrides


def _apply_overrides(config: PreTrainedConfig, overrides: dict[str, Any]) -> None:
    _apply_dict_overrides(config, apply_rotary_overrides(config.get_text_config(), overrides))


CONFIG_PATCHES.replaces(f"{_OWNER}._apply_dict_overrides")(staticmethod(_apply_overrides))


@CONFIG_PATCHES.wraps(f"{_OWNER}.get_model_arch_config")
def _finalize_config(original: Method, self: ModelConfig) -> Any:
    # Only the first call comes before vLLM draws any conclusion from the config.
    if "model_arch_config" not in vars(self):
        mlx.refuse_by_config(self.model, self.hf_config)
        if isinstance(self.hf_overrides, dict):
            rederive_after_overrides(self.hf_text_config, self.hf_overrides)
        if self.model_impl == "auto" and _needs_transformers(self.hf_config):
            self.model_impl = "transformers"
        if self.model_impl != "transformers":
            add_implied_keys(self.hf_text_config)
            refuse_unread_keys(self.hf_text_config)
    return original(self)


def _needs_transformers(config: PreTrainedConfig) -> bool:
    family, kinds = find_family(config), set(getattr(config, "layer_types", None) or ())
    return family is not None and family.vllm_ignores_layer_types and len(kinds) > 1


@CONFIG_PATCHES.wraps(f"{_OWNER}.get_and_verify_max_len")
def _choose_context(original: Method, self: ModelConfig, max_model_len: int) -> int:
    asked_for = max_model_len not in (None, -1)
    length = within_memory(self, original(self, max_model_len), asked_for)
    return fit_rotary_to_context(self, within_positions(self, length, asked_for), asked_for)
