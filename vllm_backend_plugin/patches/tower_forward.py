"""Replaces the forward of a loaded model's image or audio encoder."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.models.utils import StageMissingLayer

from vllm_backend_models.families import find_family
from vllm_backend_models.roles import Binder, NotExpressibleError, child
from vllm_backend_models.towers import FusedTower, Tower
from vllm_backend_plugin.patches import registry
from vllm_backend_plugin.patches.registry import Patch

logger = init_logger(f"vllm.{__name__}")


def held_tower(model: nn.Module, model_config: ModelConfig) -> Tower | None:
    """Returns the family's tower, unless this engine or stage has left it out."""
    family = find_family(model_config.hf_config)
    if not (family and family.tower):
        return None
    modules = dict(model.named_modules())
    held = modules.get(family.tower.path)
    return None if held is None or isinstance(held, StageMissingLayer) else family.tower


def bind_tower(tower: Tower, model: nn.Module, config: Any, chunk_tokens: int) -> FusedTower:
    module = child(model, tower.path)
    if any(isinstance(each, BaseLayerWithLoRA) for each in module.modules()):
        raise NotExpressibleError("it takes LoRA adapters")
    return tower.bind(Binder(module, 0, 0, chunk_tokens), config)


def patch_tower(
    model: nn.Module, model_config: ModelConfig, chunk_tokens: int
) -> tuple[Patch, ...]:
    if (tower := held_tower(model, model_config)) is None:
        return ()
    try:
        fused = bind_tower(tower, model, model_config.hf_config, chunk_tokens)
    except NotExpressibleError as cause:
        logger.info("The %s encoder keeps vLLM's forward, because %s.", tower.modality, cause)
        return ()
    module = child(model, tower.path)
    original = module.forward

    def encode_audio(input_features: Sequence[Tensor]) -> Tensor:
        return fused(input_features)

    def encode_images(inputs_embeds: Tensor, **options: Any) -> Tensor:
        if any(each is not None and each is not False for each in options.values()):
            return original(inputs_embeds, **options)  # It wants a mask, or every layer's output.
        return fused(inputs_embeds).to(inputs_embeds.dtype)

    reason = "The shared layer fuses norms, quantization and residuals."
    if tower.modality == "audio":
        patch = Patch(module, "forward", encode_audio, reason)
    else:
        patch = Patch(module, "forward", encode_images, reason, ("inputs_embeds",))
    registry.apply(patch)
    return (patch,)
