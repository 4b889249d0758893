"""GGUF's quantized tensors, which `sources.gguf` has already turned into grouped rows."""

import re
from typing import Any, Self

from torch import nn

from vllm_backend_errors import RefusalError
from vllm_backend_ops.formats.grouped import GroupedWeight
from vllm_backend_plugin.weights.schemes.config import QuantizedConfig
from vllm_backend_plugin.weights.schemes.parameters import Scheme
from vllm_backend_plugin.weights.sources.files import Headers

# From the names that vLLM gives to linears to those of the checkpoint.
_RENAMED = {r"(?<=\.experts)\.\d+": "", r"\.mixer\.": ".mamba.", r"\.short_conv\.": ".conv."}


class GgufConfig(QuantizedConfig):
    def __init__(self, settings: dict[str, Any]) -> None:
        """Reads the module lists. A name with no index covers that projection in every expert."""
        super().__init__()
        self.weight_bits = settings["bits"]
        self._quantized = frozenset(settings["quantized_modules"])
        self._reordered = frozenset(settings["reordered_modules"])
        self._stored = self._quantized.union(settings["float_modules"])

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config)

    def for_head(self, headers: Headers) -> QuantizedConfig:
        def modules(tensor: str) -> list[str]:
            names = (name.rpartition(".") for name in headers)
            return [_stored_name(module) for module, _, own in names if own == tensor]

        lists = {"quantized_modules": modules("qweight"), "float_modules": modules("weight")}
        head = GgufConfig(lists | {"bits": self.weight_bits, "reordered_modules": []})
        head.packed_modules_mapping = self.packed_modules_mapping
        return head

    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        if (module := _stored_name(name)) not in self._quantized:
            return None
        tensors = ["input_order"] if module in self._reordered else []
        return Scheme(GroupedWeight, frozenset(tensors))

    def parts_of(self, prefix: str) -> list[str]:
        """Names a linear's stored parts. GLM-4's are stored fused, and Gemma4 may lack one."""
        parts = super().parts_of(prefix)
        return [part for part in parts if _stored_name(part) in self._stored] or [prefix]

    def table_scheme(self) -> Scheme | None:
        return self.scheme_of("model.embed_tokens", is_head=False)

    def layer_scheme(self, layer: nn.Module, prefix: str) -> Scheme | None:
        try:
            return super().layer_scheme(layer, prefix)
        except ValueError:
            raise RefusalError(
                f"{' and '.join(self.parts_of(prefix))} run as one linear, but the GGUF file keeps "
                "only some of them in floats. Serve another of the model's files, such as Q8_0."
            ) from None


def _stored_name(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name
