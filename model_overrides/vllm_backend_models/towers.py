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
    """Leads from the model to the module whose forward runs the `layers`."""
    layer: Callable[[Any], Any]
    """Takes the whole config, and returns a `Layer`."""
    modality: Literal["image", "audio"] = "image"
    stem: Callable[[Binder, nn.Module], Callable[[Tensor], Tensor]] | None = None
    """Binds what turns one item into rows, if the module is not given those."""
    final_norm: str | None = None
    one_tile: Mapping[str, Any] = field(default_factory=dict)
    """The processor's options with which an image goes through only once."""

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
        """Returns float32. Taken one at a time, any number of items need the memory of one."""
        parts = self.layers, self.stem, self.final_norm
        return torch.stack([decoder_model_forward_base(each, None, *parts) for each in items])
