"""Replaces the forward of a loaded model's image or audio encoder."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.logger import init_logger

from vllm_backend_models.bind import bind_tower, held_tower
from vllm_backend_models.roles import NotExpressibleError, child
from vllm_backend_plugin import patching
from vllm_backend_plugin.patching import Patch

logger = init_logger(f"vllm.{__name__}")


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
    if tower.forwards:
        forwards = tower.forwards(module, fused).items()
        patches = [
            Patch(owner, "forward", each, reason, tower.arguments) for owner, each in forwards
        ]
    elif tower.modality == "audio":
        patches = [Patch(module, "forward", encode_audio, reason)]
    else:
        patches = [Patch(module, "forward", encode_images, reason, tower.arguments)]
    for patch in patches:
        patching.apply(patch)
    return tuple(patches)
