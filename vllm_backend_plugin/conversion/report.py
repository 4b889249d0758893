"""What users are told about a conversion's accuracy."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

STORED_PREFIX = "measured_"
"""Prefixes a comparison's field to make its key in the checkpoint's `quantization_config`."""

# By that field: what it is called, and its worst usual value in 8 and in 4 bits.
_MEASURES = {
    "mean_kl": ("mean KL from", {8: 0.01, 4: 0.1}),
    "least_cosine": ("least cosine with", {8: 0.995, 4: 0.95}),
    "largest_change": ("largest change in a score from", {8: 0.1, 4: 0.5}),
}


class Accuracy(NamedTuple):
    field: str
    value: float

    @classmethod
    def of(cls, comparison: Any) -> Self:
        field = next(each for each in _MEASURES if hasattr(comparison, each))
        return cls(field, getattr(comparison, field))

    @classmethod
    def stored_in(cls, settings: Mapping[str, Any]) -> Self | None:
        values = ((field, settings.get(STORED_PREFIX + field)) for field in _MEASURES)
        return next((cls(field, value) for field, value in values if value is not None), None)

    @property
    def name(self) -> str:
        return f"{_MEASURES[self.field][0]} the float model"

    def __str__(self) -> str:
        return f"{self.name} is {self.value:.4f}"

    def warning(self, model: str, bits: int) -> str | None:
        limit, falls = _MEASURES[self.field][1][bits], self.field == "least_cosine"
        if self.value >= limit if falls else self.value <= limit:
            return None
        wider = "float" if bits == 8 else "int8"
        options = "--alpha search, --keep-float" if bits == 8 else "--keep-int8"
        return (
            f"{model} is hard to quantize in this way: its {self}, and "
            f"{'below' if falls else 'above'} {limit} answers may suffer. Serve it in {wider}, or "
            f"try `vllm-backend quantize` with {options} or, for text, your own --calibration."
        )
