"""The settings of a GGUF model's architecture. One that nothing reads might change the maths."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.quantization.gguf.model import GgufModel

T = TypeVar("T")

# These repeat what the tensors say, or tell only how the model was made.
_IDLE = {"vocab_size", "attention.value_length", "rope.scaling.finetuned", "tensor_data_layout"}


class ModelSettings:
    def __init__(self, model: GgufModel) -> None:
        self.model, self._taken = model, set(_IDLE)
        self._prefix = model.setting("general.architecture", str) + "."

    def has(self, key: str) -> bool:
        return self._prefix + key in self.model.metadata

    def take(self, key: str, kind: type[T], default: T | None = None) -> T:
        self._taken.add(key)
        return self.model.setting(self._prefix + key, kind, default)

    def size(self, key: str, default: int | None = None) -> int:
        if (size := self.take(key, int, default)) < 1:
            raise self.refusal(key)
        return size

    def by_layer(self, key: str, layers: int) -> list[int]:
        """Reads a setting that is one number for all the layers, or a list with one for each."""
        if not self.is_list(key):
            return [self.take(key, int)] * layers
        values = self.take(key, np.ndarray)
        if len(values) < layers or values.dtype.kind == "f":
            raise self.refusal(key)
        return values[:layers].astype(int).tolist()

    def shared_size(self, key: str, sizes: Iterable[int]) -> int:
        """Returns the one size among some of `by_layer`. A layer that lacks the part has a zero."""
        distinct = set(sizes) - {0}
        if len(distinct) != 1 or min(distinct) < 1:
            raise self.refusal(key)
        return distinct.pop()

    def is_list(self, key: str) -> bool:
        return isinstance(self.model.metadata.get(self._prefix + key), np.ndarray)

    def ignore(self, *keys: str) -> None:
        self._taken.update(keys)

    def require_all_taken(self) -> None:
        """A zero turns a feature off, so it needs no reader."""
        for name, value in self.model.metadata.items():
            key, is_zero = (
                name.removeprefix(self._prefix),
                isinstance(value, int | float) and not value,
            )
            if name.startswith(self._prefix) and key not in self._taken and not is_zero:
                raise self.refusal(key)

    def refusal(self, key: str) -> RefusalError:
        value = self.model.metadata.get(name := self._prefix + key)
        shown = value.tolist() if isinstance(value, np.ndarray) else value  # It is then one line.
        return RefusalError(
            f"{self.model.path} sets {name} to {shown}, which vllm-backend-plugin cannot express. "
            "Name the original model in --hf-config-path."
        )
