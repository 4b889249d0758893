"""The formats whose settings cannot be trusted to say which linears are quantized."""

from typing import Any

from vllm_backend_plugin.weights.schemes.config import QuantizedConfig, with_vllm_names
from vllm_backend_plugin.weights.schemes.parameters import Scheme
from vllm_backend_plugin.weights.schemes.storage import Storage
from vllm_backend_plugin.weights.sources.files import Headers


class InferredConfig(QuantizedConfig):
    """Infers the quantized linears from the tensors, since tools silently leave some in float."""

    def __init__(self, storage: Storage | None) -> None:
        super().__init__()
        self._storage = storage
        self._schemes: dict[str, Scheme | None] = {}

    def storage_of(self, module: str) -> Storage | None:
        return self._storage

    def examine(self, headers: Headers) -> None:
        super().examine(headers)
        modules = (name.removesuffix(".weight") for name in headers if name.endswith(".weight"))
        self._schemes = dict.fromkeys(modules)
        self._schemes |= {name: each.scheme for name, each in self.stored_linears(headers).items()}

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self._schemes = {
            name: scheme
            for module, scheme in self._schemes.items()
            for name in with_vllm_names([module], hf_to_vllm_mapper)
        }

    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        for module in (name, fused_name):
            if module in self._schemes:
                return self._schemes[module]
        return None if is_head or not (storage := self.storage_of(name)) else storage.scheme
