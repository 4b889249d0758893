"""A quantized embedding, whose table may serve as the head too."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_backend_ops.formats.weight import Weight
from vllm_backend_plugin.weights.schemes.method import QuantizedMethod
from vllm_backend_plugin.weights.schemes.parameters import Scheme


class TiedHeadMethod(QuantizeMethodBase):
    """The method of a tied head, which multiplies by the quantized embedding's table."""

    def __init__(self, table: QuantizedMethod) -> None:
        self._table = table

    def create_weights(self, layer: nn.Module, *_: Any, **__: Any) -> None:
        """Creates nothing, since the head has no weights of its own."""

    def loaded_weight(self) -> Weight:
        return self._table.loaded_weight()

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._table.apply(layer, x, bias)


def embeddings(model: nn.Module) -> dict[str, Any]:
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)
    }


def quantize_embedding(model: nn.Module, scheme: Scheme, kept: Collection[str]) -> QuantizedMethod:
    """Gives an unloaded model's embeddings quantized parameters, as many ask no config for them.

    It returns the first table's method. Gemma4 has a second, of each layer's inputs. The tables
    whose own names are `kept` stay in floats.
    """
    tables = (x for name, x in embeddings(model).items() if name.rpartition(".")[2] not in kept)
    methods = [_quantize_table(table, scheme) for table in tables]
    return methods[0] if methods else QuantizedMethod(scheme)


def quantize_heads(model: nn.Module, scheme: Scheme) -> None:
    """Quantizes the heads that asked no config for a method, such as Qwen3-Next's."""
    for head in model.modules():
        if isinstance(head, ParallelLMHead) and not isinstance(head.quant_method, QuantizedMethod):
            _quantize_table(head, scheme)


def _quantize_table(table: Any, scheme: Scheme) -> QuantizedMethod:
    # Some models read their dtype or device from this.
    table.weight = table._parameters.pop("weight").new_empty(0, table.embedding_dim)
    width, rows = table.embedding_dim, table.output_partition_sizes
    sizes = width, rows, width, table.output_size, table.params_dtype
    table.quant_method = method = QuantizedMethod(scheme)
    method.create_weights(table, *sizes, weight_loader=table.weight_loader)
    return method


def tie_head(model: nn.Module, table: QuantizedMethod) -> None:
    for head in model.modules():
        if isinstance(head, ParallelLMHead):
            for name in head._parameters.keys() - {"bias"}:
                delattr(head, name)
            head.quant_method = TiedHeadMethod(table)
