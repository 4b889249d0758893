"""Runs text through a float engine, and shows an observer each linear's inputs."""

from collections.abc import Callable, Mapping
from contextlib import closing
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from vllm import LLM

from vllm_backend_errors import RefusalError
from vllm_backend_ops import ops
from vllm_backend_ops.formats.weight import Weight
from vllm_backend_plugin.conversion.evaluation.scoring import prefill_each
from vllm_backend_plugin.conversion.weights import is_table
from vllm_backend_plugin.system.heap import release_free_memory


def observe_inputs(
    llm: LLM,
    layers: Mapping[str, Any],
    windows: list[list[int]],
    title: str,
    observer: Callable[[str, Tensor], None],
    stand_ins: Mapping[str, Weight] = MappingProxyType({}),
) -> None:
    """Runs the windows, and calls `observer` with each of the `layers`' names and inputs.

    A layer that is in `stand_ins` multiplies by that weight instead. The observer may add to them.
    """
    names = {layer.weight.data_ptr(): name for name, layer in layers.items()}
    faults: list[tuple[str, Tensor]] = []
    float_linear = ops.linear.kernel

    def on_linear(x: Tensor, weight: Tensor) -> None:
        if faults or not (name := names.get(weight.data_ptr())):
            return
        if x.sum().isfinite() or (finite_rows := x.isfinite().all(dim=1)).all():
            observer(name, x)
        else:
            faults.append((name, finite_rows))

    def linear(
        x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        on_linear(x, weight)
        name = names.get(weight.data_ptr(), "")
        if name and is_table(layers[name]):  # Nothing needs the logits.
            return x.new_zeros(len(x), len(weight))
        if name in stand_ins and weight.shape == layers[name].weight.shape:
            return stand_ins[name].linear(x, None, bias, residual)
        return float_linear(x, weight, bias, residual)

    def on_experts(x: Tensor, ids: Tensor, _: Tensor, *weights: Any) -> None:
        # The op keeps the input of `down` to itself, so that is computed once more.
        _format, (gate_up,), _format, (down,), activation, biases = weights[:6]
        for expert in ids.unique().tolist():
            bias = None if biases is None else biases[expert]
            projected = ops.linear(x[(ids == expert).any(dim=1)], gate_up[expert], bias)
            on_linear(ops.gated_activation(projected, activation), down[expert])

    with (
        ops.linear.replaced(linear),
        ops.stacked_experts.observed(on_experts),
        closing(prefill_each(llm, windows, title)) as finished,
    ):
        for tokens in finished:
            release_free_memory()
            if faults:
                raise RefusalError(_why_not_finite(llm, tokens, *faults[0]))


def _why_not_finite(llm: LLM, tokens: list[int], name: str, finite_rows: Tensor) -> str:
    """Explains non-finite activations. The loader has checked the weights, so those are fine."""
    fault = (
        f"During calibration, {llm.model_config.model} computes values that are not "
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
