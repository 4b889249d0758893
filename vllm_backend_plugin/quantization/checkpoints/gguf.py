"""GGUF's quantized tensors, which `quantization.gguf` has already turned into grouped rows."""

import re
from collections.abc import Iterable
from typing import Any, Self

from torch import nn

from vllm_backend_ops.formats.grouped import GroupedWeight
from vllm_backend_plugin.quantization.checkpoints.config import QuantizedConfig
from vllm_backend_plugin.quantization.loading.parameters import Scheme


class GgufConfig(QuantizedConfig):
    def __init__(self, quantized_modules: Iterable[str], weight_bits: int) -> None:
        """One name without an index stands for the same projection of all a layer's experts."""
        super().__init__()
        self._quantized, self.weight_bits = frozenset(quantized_modules), weight_bits

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config["quantized_modules"], config["bits"])

    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        stored_as = re.sub(r"(?<=\.experts)\.\d+", "", name)
        return Scheme(GroupedWeight) if stored_as in self._quantized else None

    def table_scheme(self) -> Scheme | None:
        return self.scheme_of("model.embed_tokens", is_head=False)

    def layer_scheme(self, layer: nn.Module, prefix: str) -> Scheme | None:
        try:
            return super().layer_scheme(layer, prefix)
        except ValueError:
            raise ValueError(
                f"{' and '.join(self.parts_of(prefix))} run as one linear, but the GGUF file keeps "
                "only some of them in floats. Serve another of the model's files, such as Q8_0."
            ) from None
