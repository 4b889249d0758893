"""Calibrates an image encoder, and tries it in int8 on other pictures before any is written."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm import LLM

from vllm_backend_models.bind import bind_tower
from vllm_backend_models.roles import NotExpressibleError
from vllm_backend_models.towers import FusedTower, Tower
from vllm_backend_ops.formats.weight import Weight
from vllm_backend_plugin.conversion.calibration import calibrate
from vllm_backend_plugin.conversion.evaluation.scoring import model_of, prefill_each
from vllm_backend_plugin.conversion.recipe import Recipe
from vllm_backend_plugin.conversion.samples import picture_windows
from vllm_backend_plugin.conversion.transform import InputTransform
from vllm_backend_plugin.settings import Settings

LEAST_COSINE = 0.99


def fit(
    llm: LLM, tower: Tower, layers: Mapping[str, Any], recipe: Recipe, folder: Path
) -> dict[str, InputTransform]:
    """Returns the transforms of the tower's `layers`, or none if it must stay in float."""
    own = {name: layer for name, layer in layers.items() if name.startswith(f"{tower.path}.")}
    if not own or not _can_be_fused(llm, tower):
        return {}
    transforms = calibrate(llm, own, picture_windows(llm, tower, held_out=False), recipe, folder)
    holds = (cosine := _cosine_in_int8(llm, tower, own, transforms)) >= LEAST_COSINE
    verdict = "is quantized" if holds else f"stays in float, since that is below {LEAST_COSINE}"
    print(f"In int8 the image encoder has a cosine of {cosine:.4f}. It {verdict}.", file=sys.stderr)
    return transforms if holds else {}


def _fused(llm: LLM, tower: Tower) -> FusedTower:
    return bind_tower(tower, model_of(llm), llm.model_config.hf_config, Settings().mlp_chunk_tokens)


def _can_be_fused(llm: LLM, tower: Tower) -> bool:
    try:
        _fused(llm, tower)
    except NotExpressibleError as cause:
        print(f"The image encoder stays in float, because {cause}.", file=sys.stderr)
        return False
    return True


@torch.inference_mode()
def _cosine_in_int8(
    llm: LLM, tower: Tower, layers: Mapping[str, Any], transforms: Mapping[str, InputTransform]
) -> float:
    """Returns the patches' mean cosine with the float encoder's, in the worst picture."""
    model = model_of(llm)
    seen: list[tuple[Tensor, Tensor]] = []

    def note(_: Any, given: Any, named: Any, output: Tensor) -> None:
        seen.append((given[0] if given else named["inputs_embeds"], output))

    with model.get_submodule(tower.path).register_forward_hook(note, with_kwargs=True):
        list(prefill_each(llm, picture_windows(llm, tower, held_out=True), "Trying pictures"))
    with _in_int8(layers, transforms):
        fused = _fused(llm, tower)
    cosines = [functional.cosine_similarity(fused(x), y.float(), dim=-1).mean() for x, y in seen]
    return torch.stack(cosines).min().item()


@dataclass(frozen=True)
class _TrialMethod:
    weight: Weight

    def loaded_weight(self) -> Weight:
        return self.weight


@contextmanager
def _in_int8(layers: Mapping[str, Any], transforms: Mapping[str, InputTransform]) -> Iterator[None]:
    methods = {layer: layer.quant_method for layer in layers.values()}
    try:
        for name, layer in layers.items():
            layer.quant_method = _TrialMethod(transforms[name].int8_weight(layer.weight))
        yield
    finally:
        for layer, method in methods.items():
            layer.quant_method = method
