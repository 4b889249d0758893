"""The settings of a GGUF model's architecture. One that nothing reads might change the maths."""

from typing import TypeVar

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

    def require_all_taken(self) -> None:
        """A zero turns a feature off, so it needs no reader."""
        for name, value in self.model.metadata.items():
            key, is_zero = (
                name.removeprefix(self._prefix),
                isinstance(value, int | float) and not value,
            )
            if name.startswith(self._prefix) and key not in self._taken and not is_zero:
                raise self.refusal(key)

    def refusal(self, key: str) -> ValueError:
        name = self._prefix + key
        return ValueError(
            f"{self.model.path} sets {name} to {self.model.metadata.get(name)}, which "
            "vllm-backend-plugin cannot express. Name the original model in --hf-config-path."
        )
