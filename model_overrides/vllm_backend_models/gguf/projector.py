"""`Projector`, a family's mapping from an `mmproj` file, and the readers that families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_backend_models.gguf.header import DamagedFileError
from vllm_backend_models.gguf.parameters import Parameters, Shape
from vllm_backend_models.gguf.settings import Config, ModelSettings

WIDTH, LAYERS, HEADS = (
    "vision.embedding_length",
    "vision.block_count",
    "vision.attention.head_count",
)
PATCH, SIDE, EPSILON = (
    "vision.patch_size",
    "vision.image_size",
    "vision.attention.layer_norm_epsilon",
)


class ImageModelClass(NamedTuple):
    model_type: str
    name: str
    text_type: str | None = None
    """The `model_type` of its text's config, if that is not the text model's own."""


@dataclass(frozen=True)
class Projector:
    """Maps one of llama.cpp's types of projector back to the image encoder of a checkpoint."""

    classes: Mapping[str, ImageModelClass]
    """Transformers' class for each architecture that the text's file may have."""
    layers: str
    """vLLM's path to the encoder's layers."""
    names: Mapping[str, str]
    """vLLM's name for each module that a layer may have in the file."""
    outer_names: Mapping[str, str]
    """Like `names`, for the modules and bare parameters that lie outside the layers."""
    tokens: Mapping[str, tuple[str, ...]]
    """The special tokens, by role. Of each role's, the first that the vocabulary has is taken."""
    config: Callable[[ModelSettings, Mapping[str, int]], Config]
    """Gives all of the config but the text's, from the settings and the ids of the `tokens`."""
    processor: Callable[[ModelSettings], Config]
    """Gives processor_config.json."""
    text_config: Callable[[Config, ModelSettings], Config] = lambda *_: {}
    """Gives what the text's config needs for images, from that config and the text's settings."""
    restore: Callable[[Parameters, ModelSettings], None] = lambda *_: None
    """Undoes the converter's changes to the tensors."""
    numbered_names: Callable[[ModelSettings], Mapping[str, str]] = lambda _: {}
    """Gives further `outer_names`, which depend on the file."""
    misfit: Callable[[ModelSettings, ModelSettings], str | None] = lambda *_: None
    """Says why it is another model's than that of the text's settings, where the widths agree."""
    unused: tuple[str, ...] = ()
    """How the names of the tensors that are not read begin."""


def attention_names(path: str, output: str) -> dict[str, str]:
    names = {f"attn_{x}": f"{x}_proj" for x in "qkv"} | {"attn_out": output}
    return {stored: f"{path}.{name}" for stored, name in names.items()}


def shape_of(settings: ModelSettings, name: str) -> Shape:
    if not (tensor := settings.model.tensors.get(name)):
        raise DamagedFileError(settings.model.path, f"it has no {name}")
    return tensor.shape


def has_swapped_mlp(settings: ModelSettings) -> bool:
    """Tells whether the file is an early one, which calls the first linear of an MLP `ffn_down`."""
    return shape_of(settings, "v.blk.0.ffn_down.weight")[0] != settings.size(WIDTH)


def mlp_width(settings: ModelSettings) -> int:
    """Reads it from the tensors, since Qwen's `feed_forward_length` may be another size."""
    return shape_of(settings, "v.blk.0.ffn_down.weight")[0 if has_swapped_mlp(settings) else -1]


def encoder_config(settings: ModelSettings) -> Config:
    return {
        "hidden_size": settings.size(WIDTH),
        "intermediate_size": mlp_width(settings),
        "num_hidden_layers": settings.size(LAYERS),
        "num_attention_heads": settings.size(HEADS),
        "patch_size": settings.size(PATCH),
    }


def pixel_statistics(settings: ModelSettings) -> Config:
    """Reads the mean and the deviation that each colour is normalized by."""
    found = {}
    for name in "image_mean", "image_std":
        values = settings.take(key := f"vision.{name}", np.ndarray)
        if values.shape != (3,) or not np.isfinite(values).all():
            raise settings.invalid(key, "three numbers")
        found[name] = [float(str(each)) for each in values]  # the shortest digits
    if min(found["image_std"]) <= 0:
        raise settings.invalid("vision.image_std", "above 0")
    return found


def has_width_for_blocks(settings: ModelSettings) -> bool:
    """vLLM offers SigLIP's MLPs and Gemma4's encoder no quantization unless 64 divides them."""
    return not (settings.size(WIDTH) % 64 or mlp_width(settings) % 64)
