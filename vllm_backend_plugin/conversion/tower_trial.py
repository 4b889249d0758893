"""Calibrates an image encoder, and tries it in int8 on other pictures before any is written."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm import LLM

from vllm_backend_models.bind import bind_tower
from vllm_backend_models.roles import NotExpressibleError
from vllm_backend_models.towers import Tower
from vllm_backend_ops import ops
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


def _can_be_fused(llm: LLM, tower: Tower) -> bool:
    try:
        bind_tower(tower, model_of(llm), llm.model_config.hf_config, Settings().mlp_chunk_tokens)
    except NotExpressibleError as cause:
        print(f"The image encoder stays in float, because {cause}.", file=sys.stderr)
        return False
    return True


@torch.inference_mode()
def _cosine_in_int8(
    llm: LLM, tower: Tower, layers: Mapping[str, Any], transforms: Mapping[str, InputTransform]
) -> float:
    """Returns the patches' mean cosine with the float encoder's, in the worst picture."""
    encoder = model_of(llm).get_submodule(tower.caller or tower.path)
    calls: list[tuple[Any, Any, Any]] = []
    with encoder.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        list(prefill_each(llm, picture_windows(llm, tower, held_out=True), "Trying pictures"))
    with _in_int8(layers, transforms):
        cosines = [_mean_cosine(encoder(*given, **named), exact) for given, named, exact in calls]
    return torch.stack(cosines).min().item()


def _mean_cosine(*outputs: Any) -> Tensor:
    rounded, exact = (getattr(each, "last_hidden_state", each).float() for each in outputs)
    return functional.cosine_similarity(rounded, exact, dim=-1)[
        exact.any(dim=-1)
    ].mean()  # unpadded


def _in_int8(
    layers: Mapping[str, Any], transforms: Mapping[str, InputTransform]
) -> AbstractContextManager[Any]:
    """Has the `layers` multiply by int8 copies of their weights."""
    copies = {x.weight.data_ptr(): transforms[n].int8_weight(x.weight) for n, x in layers.items()}
    float_linear = ops.linear.kernel

    def linear(
        x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if copy := copies.get(weight.data_ptr()):
            return copy.linear(x, None, bias, residual)
        return float_linear(x, weight, bias, residual)

    return ops.linear.replaced(linear)
