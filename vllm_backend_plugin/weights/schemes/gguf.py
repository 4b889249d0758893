"""GGUF's quantized tensors, which `sources.gguf` has already turned into grouped rows."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Self

from torch import Tensor
from vllm.config import get_current_vllm_config

from vllm_backend_models.families import in_whole_model
from vllm_backend_ops.formats.grouped import GroupedWeight
from vllm_backend_plugin.weights.schemes.config import QuantizedConfig, with_vllm_names
from vllm_backend_plugin.weights.schemes.parameters import Scheme
from vllm_backend_plugin.weights.sources.files import Headers

# From the names that vLLM gives to linears to those of the checkpoint.
_RENAMED = {
    r"^language_model\.|(?<=^model\.)text_model\.": "",  # the text of an image model
    r"(?<=\.experts)\.\d+": "",
    r"\.mixer\.": ".mamba.",
    r"\.short_conv\.": ".conv.",
    r"\.attention\.output\.(?=query|key|value)": ".attention.self.",  # BERT
    r"\.attention\.(?=qkv_proj)": ".attn.",  # NomicBERT
    r"\.attention\.dense": ".attn.out_proj",
}
_ANY_LAYERS = re.compile(r"^.*?\blayers?(?=\.\d)")


class GgufConfig(QuantizedConfig):
    def __init__(self, settings: dict[str, Any]) -> None:
        """Reads the module lists. A name with no index covers that projection in every expert."""
        super().__init__()
        self.weight_bits = settings["bits"]
        self._quantized = frozenset(settings["quantized_modules"])
        self._reordered = frozenset(settings["reordered_modules"])
        self._stored = self._quantized.union(settings["float_modules"])
        self.float_tables = frozenset(x.rpartition(".")[2] for x in settings["float_modules"])
        # vLLM's Gemma3 without a head does not say what it fuses.
        self.packed_modules_mapping = {
            "qkv_proj": ["q_proj", "k_proj", "v_proj"],
            "gate_up_proj": ["gate_proj", "up_proj"],
        }
        self._table = settings.get("table", "")
        self._layers = settings.get("layers")
        """An encoder's name for its layers. vLLM's classes each put them under another."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config)

    def for_head(self, headers: Headers) -> QuantizedConfig:
        def modules(tensor: str) -> list[str]:
            names = (name.rpartition(".") for name in headers)
            return [self._stored_name(module) for module, _, own in names if own == tensor]

        lists = {"quantized_modules": modules("qweight"), "float_modules": modules("weight")}
        head = GgufConfig(lists | {"bits": self.weight_bits, "reordered_modules": []})
        head.packed_modules_mapping = self.packed_modules_mapping
        return head

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        if self._layers:
            self._quantized, self._stored = (
                frozenset(map(self._stored_name, with_vllm_names(names, hf_to_vllm_mapper)))
                for names in (self._quantized, self._stored)
            )

    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        if (module := self._stored_name(name)) not in self._quantized:
            return None
        tensors = ["input_order"] if module in self._reordered else []
        return Scheme(GroupedWeight, frozenset(tensors))

    def parts_of(self, prefix: str) -> list[str]:
        """Names a linear's stored parts. GLM-4's are stored fused, and Gemma4 may lack one."""
        parts = super().parts_of(prefix)
        return [part for part in parts if self._stored_name(part) in self._stored] or [prefix]

    def translate(self, stored: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        config = get_current_vllm_config().model_config.hf_config
        return super().translate((in_whole_model(name, config), each) for name, each in stored)

    def table_scheme(self) -> Scheme | None:
        return self.scheme_of(self._table, is_head=False)

    def _stored_name(self, name: str) -> str:
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        return _ANY_LAYERS.sub(self._layers, name) if self._layers else name
