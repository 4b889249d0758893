"""GPTQ, as AutoGPTQ, GPTQModel and transformers write it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.weights.schemes.config import UnsupportedSchemeError
from vllm_backend_plugin.weights.schemes.inferred import InferredConfig
from vllm_backend_plugin.weights.schemes.integers import (
    PIECE,
    Integers,
    IntegerStorage,
    matrix,
    unpacked,
)
from vllm_backend_plugin.weights.schemes.storage import Storage

_ONE_IN_EACH_CODE = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class GptqStorage(IntegerStorage):
    """GPTQ's transposed layout. Weights are packed along the inputs, and zeros along outputs."""

    packed_parts = "qweight", "qzeros", "scales"
    widths = 2, 3, 4, 8

    version: int = 1

    def read(self, parts: Mapping[str, Tensor]) -> Integers:
        words, zeros = (matrix(parts, part, torch.int32) for part in ("qweight", "qzeros"))
        outputs, inputs = words.shape[1], len(words) * 32 // self.bits
        codes = (unpacked(piece, self.bits) for piece in words.T.split(PIECE))
        zeros = self._zeros(zeros).T[:outputs]
        return Integers(outputs, inputs, codes, matrix(parts, "scales").T, zeros)

    def _zeros(self, words: Tensor) -> Tensor:
        """Version 1 took 1 from each. Where they fill whole words, a 0 borrowed from the next."""
        if self.version == 2:
            return unpacked(words, self.bits)
        if ones := _ONE_IN_EACH_CODE.get(self.bits):
            return unpacked(words + ones, self.bits)
        return (unpacked(words, self.bits) + 1) % 2**self.bits


class GptqConfig(InferredConfig):
    flags = "gptq", "gptq_marlin", "auto_gptq", "moe_wna16"

    def __init__(self, default: GptqStorage, rules: dict[re.Pattern[str], Storage | None]) -> None:
        """The first of the `rules` that fits the start of a module's name applies to it."""
        super().__init__(default)
        self.weight_bits, self._rules = default.bits, rules

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        for key in ("is_marlin_format", "rotation", "adapter"):
            if config.get(key):
                raise UnsupportedSchemeError(f"GPTQ with {key} {config[key]!r}")
        rules: dict[re.Pattern[str], Storage | None] = {}
        for rule, changes in (config.get("dynamic") or {}).items():
            storage = None if rule.startswith("-:") else _storage(config | changes)
            rules.setdefault(compiled_rule(rule), storage)
        return cls(_storage(config), rules)

    def storage_of(self, module: str) -> Storage | None:
        fitting = (storage for pattern, storage in self._rules.items() if pattern.match(module))
        return next(fitting, self._storage)


def _storage(settings: dict[str, Any]) -> GptqStorage:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2"):
        raise UnsupportedSchemeError(f"GPTQ in the format {layout!r}")
    if (words := settings.get("pack_dtype") or "int32") != "int32":
        raise UnsupportedSchemeError(f"GPTQ with pack_dtype {words!r}")
    size = None if settings["group_size"] == -1 else settings["group_size"]
    reordered = bool(size and settings.get("desc_act"))
    return GptqStorage(settings["bits"], size, reordered, version=1 if layout == "gptq" else 2)


def compiled_rule(rule: str) -> re.Pattern[str]:
    try:
        return re.compile(rule.removeprefix("-:").removeprefix("+:"))
    except re.error as error:
        raise RefusalError(
            f"the rule {rule!r} is no regular expression ({error}). Correct it."
        ) from None
