"""Finds what every conversion leaves in float."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear

from vllm_backend_models.families import find_family
from vllm_backend_models.layers.experts import experts_in
from vllm_backend_models.layers.mixers import MixerLayer

_LEAST_INT8_WIDTH = 16


def encoders(model: nn.Module, model_config: ModelConfig, but: str | None = None) -> list[str]:
    """Returns patterns for the image and audio encoders' linears, except those under `but`."""
    family = find_family(model_config.hf_config)
    towers = family.encoders if family else ()
    spared = set(_linears_under(model, but) if but else ())
    patterns: list[str] = []
    for path in dict.fromkeys((*towers, *getattr(model, "_tower_model_names", ()))):
        own = _linears_under(model, path)
        whole = own and all(each.startswith(f"{path}.") and each not in spared for each in own)
        patterns += [f"{path}.*"] if whole else [each for each in own if each not in spared]
    return patterns


def _linears_under(model: nn.Module, path: str) -> list[str]:
    layers = (
        each for name, each in _quantizable_linears(model) if f"{name}.".startswith(f"{path}.")
    )
    return [part for each in layers for part in each.quant_config.parts_of(each.prefix)]


def sensitive_linears(model: nn.Module) -> list[str]:
    """Names the routers and classifiers as the checkpoint does."""
    sensitive = sensitive_layers(model)
    layers = (layer for _, layer in _quantizable_linears(model) if layer in sensitive)
    return [part for layer in layers for part in layer.quant_config.parts_of(layer.prefix)]


def sensitive_layers(model: nn.Module) -> set[nn.Module]:
    """Finds the routers and classifiers, which are small and sensitive to rounding."""
    widths = {each.moe.num_experts for each in experts_in(model).values()}
    mixers = (each for each in model.modules() if isinstance(each, MixerLayer))
    named = {mixer.get_submodule(name) for mixer in mixers for name in mixer.kept_in_float}
    named |= {layer for name, layer in model.named_children() if name == "score"}

    def routes(layer: Any) -> bool:
        return min(layer.input_size, layer.output_size) < _LEAST_INT8_WIDTH or (
            layer.output_size in widths
        )

    return named | {x for x in model.modules() if isinstance(x, ReplicatedLinear) and routes(x)}


def _quantizable_linears(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and layer.quant_config is not None:
            yield name, layer
