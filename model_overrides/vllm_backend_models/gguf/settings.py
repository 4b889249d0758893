"""Reads a GGUF architecture's settings, and refuses unread ones, which might change the maths."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.model import GgufModel

T = TypeVar("T")
Config = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
KV_HEADS = "attention.head_count_kv"

# These repeat what the tensors say, or tell only how the model was made.
_UNUSED = {"vocab_size", "attention.value_length", "rope.scaling.finetuned", "tensor_data_layout"}
_LIMITS: dict[type, float] = {int: 2**32, float: float(np.finfo(np.float32).max)}


class ModelSettings:
    def __init__(self, model: GgufModel) -> None:
        self.model, self._taken = model, set(_UNUSED)
        self.assumptions: list[str] = []
        self._prefix = f"{model.architecture}."

    def has(self, key: str) -> bool:
        return self._prefix + key in self.model.metadata

    def take(self, key: str, kind: type[T], default: T | None = None) -> T:
        self._taken.add(key)
        value = self.model.setting(self._prefix + key, kind, default)
        # No count, scale or limit is negative, and llama.cpp keeps each in 32 bits.
        if isinstance(value, int | float) and not 0 <= value < _LIMITS.get(kind, math.inf):
            raise self.invalid(key, f"at least 0 and below {_LIMITS[kind]:.3g}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        if not (size := self.take(key, int, default)):
            raise self.invalid(key, "above 0")
        return size

    def above(self, floor: float, key: str, default: float | None = None) -> float:
        if (value := self.take(key, float, default)) <= floor:
            raise self.invalid(key, f"above {floor}")
        return value

    def at_most(self, most: int, key: str, default: int | None = None) -> int:
        if (size := self.size(key, default)) > most:
            raise self.invalid(key, f"at most {most}")
        return size

    def scale(self, key: str, default: float = 1.0) -> float:
        """Reads a factor, for which llama.cpp takes zero to mean the default."""
        return self.take(key, float, 0.0) or default

    def assume(self, assumption: str) -> None:
        """Records, for the log, what is assumed in place of a setting that the converter drops."""
        self.assumptions.append(assumption)

    def by_layer(self, key: str, layers: int) -> list[int]:
        """Reads a setting that is one number for all the layers, or a list with one for each."""
        if not self.is_list(key):
            return [self.take(key, int)] * layers
        values = self.take(key, np.ndarray)
        if len(values) < layers or values.dtype.kind == "f" or (values < 0).any():
            raise self.invalid(key, f"{layers} counts, one for each layer")
        return values[:layers].astype(int).tolist()

    def shared_size(self, key: str, sizes: Iterable[int]) -> int:
        """Returns the one nonzero value in `sizes`. A layer that lacks the part has a zero."""
        distinct = set(sizes) - {0}
        if len(distinct) != 1:
            raise self.refusal(key)
        return distinct.pop()

    def is_list(self, key: str) -> bool:
        return isinstance(self.model.metadata.get(self._prefix + key), np.ndarray)

    def ignore(self, *keys: str) -> None:
        self._taken.update(keys)

    def require_all_taken(self) -> None:
        """Refuses any setting that was never read, unless it is zero, which turns a feature off."""
        for name, value in self.model.metadata.items():
            key = name.removeprefix(self._prefix)
            is_zero = isinstance(value, int | float) and not value
            if name.startswith(self._prefix) and key not in self._taken and not is_zero:
                raise self.refusal(key)

    def invalid(self, key: str, wanted: str) -> RefusalError:
        return self.model.invalid(self._prefix + key, wanted)

    def refusal(self, key: str) -> RefusalError:
        name = self._prefix + key
        return RefusalError(
            f"{self.model.path} sets {name} to {self.model.shown(name)}, which vllm-backend-plugin "
            "cannot express. Name the original model in --hf-config-path."
        )
