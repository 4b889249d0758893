"""Encoders of images and audio whose layers are those of the fused decoder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vllm_backend_models.blocks.norm import NoNorm, norm
from vllm_backend_models.decoder import decoder_model_forward_base
from vllm_backend_models.roles import Binder, child


@dataclass(frozen=True)
class Tower:
    """Describes a stack of layers in which each patch or frame sees all the others."""

    path: str
    """The path from the model to the module whose forward runs the `layers`."""
    layer: Callable[[Any], Any]
    """Returns the `Layer` spec, from the whole config."""
    modality: Literal["image", "audio"] = "image"
    stem: Callable[[Binder, nn.Module], Callable[[Tensor], Tensor]] | None = None
    """Binds the function that embeds one item, if the module is not given embeddings."""
    final_norm: str | None = None
    one_tile: Mapping[str, Any] = field(default_factory=dict)
    """The processor options that turn off the splitting of an image into tiles."""

    def bind(self, binder: Binder, config: Any) -> "FusedTower":
        module, spec = binder.decoder, self.layer(config)
        bound = FusedTower(
            self.stem(binder, module) if self.stem else Tensor.float,
            [spec.bind(binder, each) for each in child(module, "layers").children()],
            norm(binder.claim(module, self.final_norm)) if self.final_norm else NoNorm(),
        )
        binder.require_all_claimed()
        return bound


@dataclass(frozen=True)
class FusedTower:
    stem: Callable[[Tensor], Tensor]
    layers: Sequence[Any]
    final_norm: Callable[[Tensor], Any]

    def __call__(self, items: Sequence[Tensor] | Tensor) -> Tensor:
        """Encodes the items to float32, one at a time to bound the memory."""
        parts = self.layers, self.stem, self.final_norm
        return torch.stack([decoder_model_forward_base(each, None, *parts) for each in items])
