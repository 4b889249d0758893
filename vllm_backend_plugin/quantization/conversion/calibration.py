"""Runs text through a float engine, and fits a transform to each linear's inputs."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm import LLM
from vllm.model_executor.layers.linear import RowParallelLinear

from vllm_backend_errors import RefusalError
from vllm_backend_ops import ops
from vllm_backend_plugin.evaluation.scoring import prefill_each
from vllm_backend_plugin.quantization.conversion.recipe import USUAL_ROTATION, Recipe
from vllm_backend_plugin.quantization.conversion.transform import (
    Channels,
    InputTransform,
    Trial,
    smoothing,
    with_random_signs,
)
from vllm_backend_plugin.quantization.conversion.weights import is_table, layers_in_4_bits
from vllm_backend_plugin.quantization.loading.on_disk import DiskMemory
from vllm_backend_plugin.system.heap import release_free_memory

_SEARCHED_ALPHAS = [tenths / 10 for tenths in range(1, 10)]
_LEAST_MIXING_ROTATION = 8
_LEAST_ROWS_TO_SMOOTH = 16  # in fewer, as a rare expert gets, a channel may be quiet by chance


def calibrate(
    llm: LLM, layers: Mapping[str, Any], windows: list[list[int]], recipe: Recipe, folder: Path
) -> dict[str, InputTransform]:
    """The inputs of the linears that get 4 bits wait in `folder` until those are rounded."""
    inputs: dict[str, Channels] = {}
    kept: dict[str, list[Tensor]] = {name: [] for name in layers_in_4_bits(layers, recipe)}
    disk = DiskMemory(folder)

    def note(name: str, x: Tensor) -> None:
        if name in kept:
            kept[name].append(disk.empty_like(rows := x.bfloat16()).copy_(rows))
        if name in inputs:
            inputs[name].observe(x)
        else:
            inputs[name] = Channels(x)

    observe_inputs(llm, layers, windows, "Calibrating", note)
    for name, seen in inputs.items():
        if recipe.centred_head and is_table(layers[name]):
            seen.centre()
    candidates = {n: _candidates(n, layer, inputs.get(n), recipe) for n, layer in layers.items()}
    transforms = {name: each[0] for name, each in candidates.items()}
    static = recipe.activations == "per_tensor"
    if static or recipe.alpha == "search":
        trials = {name: Trial(candidates[name]) for name in inputs}
        observe_inputs(llm, layers, windows, "Fitting", lambda name, x: trials[name].observe(x))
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


def _role(name: str) -> str:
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
    rotation = _rotation(layer, recipe)
    if inputs is None or inputs.rows < _LEAST_ROWS_TO_SMOOTH or recipe.alpha == "off":
        ones = torch.ones(weight.shape[1], dtype=torch.float32)
        return [InputTransform(ones, rotation, inputs.mean if inputs else None)]
    alphas = _SEARCHED_ALPHAS if recipe.alpha == "search" else [recipe.alpha]
    mixed = rotation >= _LEAST_MIXING_ROTATION and recipe.activations == "per_token"
    factors = [smoothing(weights, inputs, alpha, mixed) for alpha in alphas]
    if mixed and recipe.largest_rotation > USUAL_ROTATION:
        factors = list(map(with_random_signs, factors))
    return [InputTransform(each, rotation, inputs.mean) for each in factors]


def _rotation(layer: Any, recipe: Recipe) -> int:
    """After attention or an activation, a token's energy lies in few places, and must go far."""
    if isinstance(layer, RowParallelLinear):
        return math.gcd(recipe.largest_rotation, layer.weight.shape[1] // recipe.ranks)
    return math.gcd(recipe.largest_rotation, USUAL_ROTATION, layer.weight.shape[1])


def observe_inputs(
    llm: LLM,
    layers: Mapping[str, Any],
    windows: list[list[int]],
    title: str,
    observer: Callable[[str, Tensor], None],
) -> None:
    names = {layer.weight.data_ptr(): name for name, layer in layers.items()}
    faults: list[tuple[str, Tensor]] = []

    def on_linear(x: Tensor, weight: Tensor, *_: Any) -> None:
        if name := names.get(weight.data_ptr()):
            finite_rows = x.amax(dim=1).isfinite() & x.amin(dim=1).isfinite()
            if not faults and not finite_rows.all():
                faults.append((name, finite_rows))
            observer(name, x)

    def on_experts(x: Tensor, ids: Tensor, _: Tensor, *weights: Any) -> None:
        # The op keeps the input of `down` to itself, so that is computed once more.
        gate_up, down, activation, biases = weights[:4]
        for expert in ids.unique().tolist():
            bias = None if biases is None else biases[expert]
            projected = ops.linear(x[(ids == expert).any(dim=1)], gate_up[expert], bias)
            on_linear(ops.gated_activation(projected, activation), down[expert])

    with (
        ops.linear.observed(on_linear),
        ops.experts.observed(on_experts),
        closing(prefill_each(llm, windows, title)) as finished,
    ):
        for tokens in finished:
            release_free_memory()
            if faults:
                raise RefusalError(_why_not_finite(llm, tokens, *faults[0]))


def _why_not_finite(llm: LLM, tokens: list[int], name: str, finite_rows: Tensor) -> str:
    """The loader has checked the weights, so the fault is in what the float model computes."""
    fault = (
        f"In float, before any quantizing, {llm.model_config.model} computes values that are not "
        f"finite, first in the input of {name.removesuffix('.weight')}"
    )
    if len(finite_rows) == len(tokens):  # an expert sees only some of them
        token = tokens[finite_rows.tolist().index(False)]
        fault += f", at token {token} of the vocabulary"
        (embedding,) = llm.apply_model(lambda model: model.embed_input_ids(torch.tensor([token])))
        if not embedding.any():
            return (
                f"{fault}, whose embedding is all zeros. Give that token an embedding, or give "
                "`vllm-backend quantize` a --calibration text without it."
            )
    if llm.model_config.dtype == torch.float16:
        return f"{fault}. They may overflow float16: try --dtype bfloat16."
    return f"{fault}. Check that it answers sensibly without --quantization."
