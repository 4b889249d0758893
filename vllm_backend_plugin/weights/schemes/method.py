"""The vLLM linear method of quantized layers, which leaves storage and maths to a weight format."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_backend_errors import RefusalError
from vllm_backend_models.blocks.linear import InputsGathered, Linear
from vllm_backend_models.layers.registration import on_rows
from vllm_backend_ops.formats.weight import Weight
from vllm_backend_plugin.system.heap import note_freed
from vllm_backend_plugin.weights.schemes.parameters import Scheme, add_parameters


@contextmanager
def _naming_layer(layer: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RefusalError(f"{layer.prefix}.{error}") from None


class QuantizedMethod(LinearMethodBase):
    """Creates, packs and applies the weight of one layer."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self._packed = False

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        count = input_size_per_partition
        first = layer.tp_rank * count if count < input_size else 0
        self._inputs, load_shard = range(first, first + count), extra_weight_attrs["weight_loader"]
        self._gathers = count < input_size and "input_order" in self.scheme.tensors
        outputs = sum(output_partition_sizes)
        add_parameters(layer, self.scheme, outputs, self._inputs, input_size, load_shard)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        return layer  # The head keeps its own weights, unless the loader ties a quantized table.

    def pack(self, layer: Any) -> Tensor:
        if not self._packed:
            with _naming_layer(layer):
                if not layer.qweight.numel():  # vLLM does not miss a parameter that starts empty.
                    raise RefusalError("qweight is missing. Copy or quantize the model again.")
                self.use_packed(layer, self.scheme.format.pack(layer.qweight.data))
            note_freed(layer.qweight.nbytes)
        return layer.qweight.data

    def use_packed(self, layer: Any, packed: Tensor) -> None:
        layer.qweight.data, self._packed = packed, True

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.qweight.is_meta:  # vLLM builds an embedder's head, and never loads it.
            return
        self.pack(layer)
        with _naming_layer(layer):
            weight = self.scheme.format.load(dict(layer.named_parameters()), self._inputs)
        self._weight = InputsGathered(weight) if self._gathers else weight

    def loaded_weight(self) -> Weight:
        return self._weight

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return on_rows(Linear(self._weight, bias), x)

    def embedding(self, layer: Any, token_ids: Tensor) -> Tensor:
        rows = self._weight.rows(token_ids.flatten().int(), layer.params_dtype)
        return rows.unflatten(0, token_ids.shape)
