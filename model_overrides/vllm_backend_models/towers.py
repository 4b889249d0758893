"""Encoders of images and audio whose layers are those of the fused decoder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vllm_backend_models.blocks.norm import NoNorm, norm
from vllm_backend_models.decoder import decoder_model_forward_base
from vllm_backend_models.mixers.tower_attention import Patches
from vllm_backend_models.roles import Binder, child

Forwards = Mapping[nn.Module, Callable[..., Any]]


@dataclass(frozen=True)
class Tower:
    """Describes a stack of layers in which each patch or frame sees all the others."""

    path: str
    """The path from the model to the module whose forward runs the `layers`, or to their list."""
    layer: Callable[[Any], Any]
    """Returns the `Layer` spec, from the whole config."""
    modality: Literal["image", "audio"] = "image"
    stem: Callable[[Binder, nn.Module], Callable[[Tensor], Tensor]] | None = None
    """Binds the function that embeds one item, if the module is not given embeddings."""
    final_norm: str | None = None
    one_tile: Mapping[str, Any] = field(default_factory=dict)
    """The processor options that turn off the splitting of an image into tiles."""
    picture_side: int | None = None
    """The side of the pictures that calibrate it, where a larger image makes more tokens."""
    forwards: Callable[[nn.Module, "FusedTower"], Forwards] | None = None
    """Gives the forwards that replace vLLM's, where the layers take more than the embeddings."""
    arguments: tuple[str, ...] = ("inputs_embeds",)
    """How the parameters of an image encoder's replaced forwards must begin."""
    caller: str | None = None
    """Where `path` is only a list of layers, the path to the module that runs them."""

    def bind(self, binder: Binder, config: Any) -> "FusedTower":
        module, spec = binder.decoder, self.layer(config)
        layers = module if self.caller else child(module, "layers")
        bound = FusedTower(
            self.stem(binder, module) if self.stem else Tensor.float,
            [spec.bind(binder, each) for each in layers.children()],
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
        return torch.stack([self.encode(each) for each in items])

    def encode(self, item: Tensor, patches: Patches | None = None) -> Tensor:
        return decoder_model_forward_base(item, patches, self.layers, self.stem, self.final_norm)


def by_layer(
    read_patches: Callable[..., Patches],
) -> Callable[[nn.Module, FusedTower], Forwards]:
    """Replaces each layer's forward. `read_patches` takes its arguments after the states."""

    def forward(layer: Any, states: Tensor, *given: Any, **named: Any) -> Tensor:
        output = layer(read_patches(*given, **named), states.flatten(0, -2).float())
        return output.to(states.dtype).view_as(states)

    return lambda modules, fused: {
        module: partial(forward, layer)
        for module, layer in zip(modules.children(), fused.layers, strict=True)
    }
