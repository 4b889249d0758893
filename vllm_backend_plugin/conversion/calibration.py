"""Fits a transform to each linear's inputs, as a float engine computes them from text."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm import LLM
from vllm.model_executor.layers.linear import RowParallelLinear

from vllm_backend_errors import RefusalError
from vllm_backend_ops import ops
from vllm_backend_ops.formats.weight import Weight
from vllm_backend_plugin.conversion.observation import observe_inputs
from vllm_backend_plugin.conversion.recipe import USUAL_ROTATION, Recipe
from vllm_backend_plugin.conversion.transform import (
    Channels,
    InputTransform,
    Trial,
    smoothing,
    with_random_signs,
)
from vllm_backend_plugin.conversion.weights import is_expert, is_table, layers_in_4_bits
from vllm_backend_plugin.weights.on_disk import DiskMemory

_SEARCHED_ALPHAS = [tenths / 10 for tenths in range(1, 10)]
_LEAST_MIXING_ROTATION = 8
_LEAST_ROWS_TO_SMOOTH = 16  # in fewer, as a rare expert gets, a channel may be quiet by chance
_LEAST_ROWS_FOR_INT8 = 128


def calibrate(
    llm: LLM, layers: Mapping[str, Any], windows: list[list[int]], recipe: Recipe, folder: Path
) -> dict[str, InputTransform]:
    """Runs the windows through the float model, and returns each linear's input transform.

    The inputs of the linears that get 4 bits wait in `folder` until those are rounded. Once such a
    linear has seen some, an int8 copy stands in for it. That is over twice as fast, and its noise
    is a twentieth of what 4 bits will add.
    """
    inputs: dict[str, Channels] = {}
    kept: dict[str, list[Tensor]] = {name: [] for name in layers_in_4_bits(layers, recipe)}
    stand_ins: dict[str, Weight] = {}
    dense = (name for name in kept if not is_table(layers[name]) and not is_expert(name))
    waiting = set(dense if ops.int8_linear.has_kernel else ())
    # The stand-ins have files of their own, which go as soon as calibration ends.
    disk, stand_in_disk = DiskMemory(folder), DiskMemory(folder)

    def note(name: str, x: Tensor) -> None:
        if name in kept:
            kept[name].append(disk.empty_like(rows := x.bfloat16()).copy_(rows))
        if name in inputs:
            inputs[name].observe(x)
        else:
            inputs[name] = Channels(x)
        if name in waiting and inputs[name].rows >= _LEAST_ROWS_FOR_INT8:
            waiting.remove(name)
            (transform,) = _candidates(name, layers[name], inputs[name], Recipe())
            stand_ins[name] = transform.int8_weight(layers[name].weight, stand_in_disk)

    observe_inputs(llm, layers, windows, "Calibrating", note, stand_ins)
    for name, seen in inputs.items():
        if recipe.centred_head and is_table(layers[name]):
            seen.centre()
    candidates = {n: _candidates(n, layer, inputs.get(n), recipe) for n, layer in layers.items()}
    transforms = {name: each[0] for name, each in candidates.items()}
    static = recipe.activations == "per_tensor"
    if static or recipe.alpha == "search":
        trials = {name: Trial(candidates[name]) for name in inputs}
        observe_inputs(
            llm, layers, windows, "Fitting", lambda n, x: trials[n].observe(x), stand_ins
        )
        for name, trial in trials.items():
            transforms[name] = trial.best(layers[name].weight, inputs[name], static)
    if static:
        # An expert that the text never reached gets the range of its fellows' inputs.
        ranges: dict[str, float] = defaultdict(float)
        for name, seen in inputs.items():
            ranges[_role(name)] = max(ranges[_role(name)], seen.peaks.max().item())
        for name in layers.keys() - inputs.keys():
            transforms[name] = transforms[name].with_step(ranges.get(_role(name), 1) / 127)
    return {name: replace(each, inputs=kept.get(name)) for name, each in transforms.items()}


def uncalibrated(name: str, layer: Any, ranks: int = 1) -> InputTransform:
    """Returns the transform of a linear whose inputs are unknown, which only rotates them."""
    return _candidates(name, layer, None, Recipe(ranks=ranks))[0]


def _role(name: str) -> str:
    """Drops the last index from a name, so that a layer's experts share one."""
    return re.sub(r"\d+(\D*)$", r"\1", name)


def _candidates(
    name: str, layer: Any, inputs: Channels | None, recipe: Recipe
) -> list[InputTransform]:
    weights = Channels(weight := layer.weight)
    if not all(each is None or each.squares.isfinite().all() for each in (weights, inputs)):
        raise RefusalError(
            f"{name}, or its input during calibration, is too large to quantize. Check the "
            "checkpoint; if it is float16, try --dtype bfloat16."
        )
    rotation = _rotation_block(layer, recipe)
    if inputs is None or inputs.rows < _LEAST_ROWS_TO_SMOOTH or recipe.alpha == "off":
        ones = torch.ones(weight.shape[1], dtype=torch.float32)
        return [InputTransform(ones, rotation, inputs.mean if inputs else None)]
    alphas = _SEARCHED_ALPHAS if recipe.alpha == "search" else [recipe.alpha]
    mixed = rotation >= _LEAST_MIXING_ROTATION and recipe.activations == "per_token"
    factors = [smoothing(weights, inputs, alpha, mixed) for alpha in alphas]
    if mixed and recipe.largest_rotation > USUAL_ROTATION:
        factors = list(map(with_random_signs, factors))
    return [InputTransform(each, rotation, inputs.mean) for each in factors]


def _rotation_block(layer: Any, recipe: Recipe) -> int:
    """Chooses a layer's rotation block. Row-parallel inputs are spiky, so theirs may be wider."""
    if isinstance(layer, RowParallelLinear):
        return math.gcd(recipe.largest_rotation, layer.weight.shape[1] // recipe.ranks)
    return math.gcd(recipe.largest_rotation, USUAL_ROTATION, layer.weight.shape[1])
