"""AutoRound's integers, which it stores in GPTQ's layout or in AWQ's."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from vllm_backend_plugin.weights.schemes.awq import AwqStorage
from vllm_backend_plugin.weights.schemes.config import UnsupportedSchemeError
from vllm_backend_plugin.weights.schemes.gptq import GptqStorage, compiled_rule
from vllm_backend_plugin.weights.schemes.inferred import InferredConfig
from vllm_backend_plugin.weights.schemes.integers import IntegerStorage
from vllm_backend_plugin.weights.schemes.storage import Storage

_USUAL = "auto_round:auto_gptq"
_LAYOUTS: dict[str, Callable[[int, int | None], IntegerStorage]] = {
    _USUAL: GptqStorage,
    "auto_round": partial(GptqStorage, version=2),
    "auto_round:auto_awq": AwqStorage,
}


class AutoRoundConfig(InferredConfig):
    flags = "auto-round", "inc"

    def __init__(self, default: IntegerStorage, by_name: dict[str, Storage]) -> None:
        """The keys of `by_name` are modules' names, or else patterns that are found in them."""
        super().__init__(default)
        self.weight_bits, self._by_name = default.bits, by_name
        patterns = (name for name in by_name if not re.fullmatch(r"\w+(\.\w+)+", name))
        self._patterns = {compiled_rule(name): by_name[name] for name in patterns}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layers = {name: config | own for name, own in (config.get("extra_config") or {}).items()}
        # The tensors tell which linears are in floats.
        by_name = {name: _storage(own) for name, own in layers.items() if own["bits"] < 16}
        return cls(_storage(config), dict(by_name))

    def storage_of(self, module: str) -> Storage | None:
        fitting = (storage for pattern, storage in self._patterns.items() if pattern.search(module))
        return self._by_name.get(module) or next(fitting, self._storage)


def _storage(settings: dict[str, Any]) -> IntegerStorage:
    # An early checkpoint names only its backend, and those differ in their zero points.
    backend = settings.get("backend", "auto")
    implied = _USUAL if backend == "auto" or "gptq" in backend else backend
    if not (layout := _LAYOUTS.get(packing := settings.get("packing_format", implied))):
        raise UnsupportedSchemeError(f"AutoRound with packing_format {packing!r}")
    if (kind := settings.get("data_type", "int")) != "int":
        raise UnsupportedSchemeError(f"AutoRound with data_type {kind!r}")
    return layout(
        settings["bits"], None if settings["group_size"] == -1 else settings["group_size"]
    )
