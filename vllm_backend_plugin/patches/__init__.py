"""Every change that the plugin makes to vLLM. Each goes through `vllm_backend_plugin.patching`."""

import pkgutil
from importlib import import_module

from vllm_backend_plugin.patching import DECLARED, PatchSet, Stage


def patch_sets() -> list[PatchSet]:
    """Finds those of every module here. It imports much of vLLM, and applies nothing."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        import_module(module.name)
    return DECLARED


def apply_patches(stage: Stage) -> None:
    for patch_set in patch_sets():
        if patch_set.stage == stage:
            patch_set.apply()
