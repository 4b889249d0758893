"""Readies a model for LoRA, and computes the adapters' products."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear

from vllm_backend_errors import RefusalError
from vllm_backend_models.building.model import DefinedModel
from vllm_backend_models.layers.mixers import MixerLayer
from vllm_backend_ops import ops

Runs = list[tuple[int, slice]]
"""Each adapter's slot, and some adjacent rows that use it."""


@contextmanager
def ready_for_lora(model: Any, config: Any) -> Iterator[None]:
    """Prepares a model while vLLM adds LoRA layers, hiding the modules that must get none."""
    # vLLM ignores an adapter of a linear that is stored fused, unless it is listed as such.
    kinds = QKVParallelLinear, MergedColumnParallelLinear
    names = (name for name, module in model.named_modules() if isinstance(module, kinds))
    fused = {own: [own] for own in (name.rpartition(".")[2] for name in names)}
    defined = isinstance(model, DefinedModel)
    model.packed_modules_mapping = (
        fused | model.packed_modules_mapping | (model.lora_packing if defined else {})
    )
    if defined and (targets := config.target_modules):
        if not model.embedding_modules and {"lm_head", "embed_tokens"} & set(targets):
            raise RefusalError(
                "This model's head and embedding cannot be in --lora-target-modules."
            )
        if mapper := getattr(model, "hf_to_vllm_mapper", None):  # Adapters' names go through it.
            config.target_modules = mapper.apply_list(targets)
    hidden = {path: model.get_submodule(path) for path in paths_without_lora(model)}
    for path in hidden:
        model.set_submodule(path, nn.Module())
    yield
    for path, module in hidden.items():
        model.set_submodule(path, module)


def paths_without_lora(model: nn.Module) -> list[str]:
    if isinstance(model, DefinedModel):
        return model.without_lora
    barred: set[Any] = set()
    for layer in model.modules():
        if isinstance(layer, MoERunner):  # It calls its gate by a reference of its own.
            barred |= {layer, layer.gate}
        elif isinstance(layer, MixerLayer):
            barred |= set(map(layer.get_submodule, layer.without_lora))
    paths = [name for name, each in model.named_modules(remove_duplicate=False) if each in barred]
    return [path for path in paths if path.rpartition(".")[0] not in paths]


def decoder_path(model: Any) -> str:
    """Returns the path of the text's decoder, as an adapter for this model would name it."""
    layers = re.compile(r"((?:.+\.)?(?:language_model|text_model)(?:\.model)?)\.layers")
    found = (layers.fullmatch(name) for name, _ in model.named_modules())
    return next((each[1] for each in found if each), "model")


def _runs(slots: Tensor) -> Iterator[tuple[int, slice]]:
    """Yields each run of adjacent rows that use one adapter, with that adapter's slot."""
    begin = 0
    for slot, rows in groupby(slots.tolist()):
        end = begin + len(list(rows))
        if slot >= 0:
            yield slot, slice(begin, end)
        begin = end


def _add_products(y: Tensor, x: Tensor, stacked: Tensor, runs: Runs, scale: float = 1.0) -> None:
    for slot, rows in runs:
        y[rows].add_(ops.linear(x[rows].float().contiguous(), stacked[slot, 0]), alpha=scale)


def _add_low_rank(y: Tensor, x: Tensor, a: Tensor, b: Tensor, runs: Runs, scale: float) -> None:
    for slot, rows in runs:
        low = ops.linear(x[rows].float().contiguous(), a[slot, 0])
        y[rows, : b.shape[2]].add_(ops.linear(low, b[slot, 0]), alpha=scale)


class LoraKernels(PunicaWrapperBase):
    """LoRA on our linear op. vLLM's own CPU kernels copy the weights for every token."""

    _token_runs: Runs

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        self._token_runs = list(_runs(self.token_lora_indices))

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        **_: Any,
    ) -> None:
        parts = y.split(list(output_slices), dim=1)
        for part, a, b in zip(parts, lora_a_stacked, lora_b_stacked, strict=True):
            _add_low_rank(part, x, a, b, self._token_runs, scale)

    def add_lora_embedding(self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, **_: Any) -> None:
        _add_products(y, x, lora_b_stacked, self._token_runs)

    def add_lora_logits(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        **_: Any,
    ) -> None:
        runs = list(_runs(self.sampler_indices))
        _add_low_rank(y, x, lora_a_stacked, lora_b_stacked, runs, scale)

    def apply_lora_full_linear(
        self,
        y: Tensor,
        x: Tensor,
        weight_stacked: Tensor,
        bias_stacked: Tensor,
        module_enabled: Tensor,
    ) -> None:
        """Applies an adapter that brings a whole classifier."""
        own = torch.zeros_like(y, dtype=torch.float32)
        _add_products(own, x, weight_stacked, list(_runs(self.sampler_indices)))
        y.copy_(self._select_full_linear_output(y, own, bias_stacked, module_enabled))

    def add_shrink(
        self,
        y: Sequence[Tensor],
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        scale: float,
        **_: Any,
    ) -> None:
        for part, a in zip(y, lora_a_stacked, strict=True):
            _add_products(part, x, a, self._token_runs, scale)

    def add_expand(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("Only --fully-sharded-loras needs this, and it is refused.")
