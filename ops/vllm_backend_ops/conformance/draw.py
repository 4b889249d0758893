"""The `Case` type, and the seeded random generator from which cases are built."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
FLOATS = torch.float32, torch.bfloat16, torch.float16
STEP_ROUNDINGS = 2 / 127 / torch.finfo(torch.float32).eps
"""The tolerance of ops that quantize inside: a value may round to either int8 step."""
BFLOAT16_ROUNDINGS = torch.finfo(torch.bfloat16).eps / 2 / torch.finfo(torch.float32).eps
"""The tolerance of a product with bfloat16 values, which may round its other side to that type."""
ADDENDS = 10
"""A bound on the size of a bias plus a residual, which are drawn from a normal distribution."""


@dataclass(frozen=True)
class Unpacked:
    """An int8 weight, or a stack of them, that each backend must pack for itself."""

    weight: Tensor


@dataclass(frozen=True)
class Case:
    """The arguments of one call, and the tolerance of its results."""

    arguments: dict[str, Any]
    roundings: float = 0
    """The tolerance, as a multiple of `magnitude` times float32's epsilon."""
    magnitude: Tensor | float | None = None
    """The size of the terms that make each output. By default, its row's largest value."""
    dequantize_cache: Callable[[Tensor], Tensor] | None = None
    """If set, `kv_cache` is dequantized with this, and compared to within an int8 step."""


class Draw:
    """A seeded source of random sizes and tensors. The seed also picks the float dtype."""

    def __init__(self, seed: int) -> None:
        self._choices, self._values = random.Random(seed), torch.Generator().manual_seed(seed)
        self.seed, self.dtype = seed, FLOATS[seed % len(FLOATS)]
        self.poisoned_row: int | None = None

    def choice(self, options: Sequence[T]) -> T:
        return self._choices.choice(options)

    def maybe(self, value: T) -> T | None:
        return value if self._choices.random() < 0.7 else None

    def size(self, most: int) -> int:
        """Draws a size, which often lies beside a multiple of a vector's width."""
        edges = [each + step for each in (8, 16, 32, 64, 128, 256) for step in (-1, 0, 1)]
        return self.choice([self._choices.randint(1, most), min(most, self.choice([1, *edges]))])

    def tokens(self, most: int = 20) -> int:
        return {3: 0, 4: 1}.get(self.seed % 10, self.size(most))

    def integers(
        self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64
    ) -> Tensor:
        return torch.randint(low, high, shape, generator=self._values, dtype=dtype)

    def distinct(self, high: int, count: int) -> Tensor:
        return torch.randperm(high, generator=self._values)[:count]

    def positive(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._values) + 0.1

    def normal(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        return (torch.randn(shape, generator=self._values) * scale).to(dtype or self.dtype)

    def rows(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        return self.apart(self.normal(*shape, scale=scale, dtype=dtype))

    def apart(self, x: Tensor) -> Tensor:
        """Returns a copy that often has gaps between its rows, and a misaligned start."""
        gap = self.choice([0, 3])
        return x.new_zeros(*x.shape[:-1], x.shape[-1] + gap)[..., gap:].copy_(x)

    def addends(self, tokens: int, outputs: int) -> dict[str, Any]:
        bias, residual = self.normal(outputs), self.rows(tokens, outputs)
        return {"bias": self.maybe(bias), "residual": self.maybe(residual)}

    def hostile_rows(self, tokens: int, width: int) -> Tensor:
        """Draws rows of which some are huge, tiny or zero, and perhaps one is not finite."""
        x = self.rows(tokens, width)
        extremes = [1, 1, 1, 0, *([30, 1e-3] if self.dtype == torch.float16 else [1e12, 1e-12])]
        for row in x:
            row *= self.choice(extremes)
        if tokens > 1 and self.seed % 4 == 1:
            self.poisoned_row = self._choices.randrange(tokens)
            x[self.poisoned_row, self._choices.randrange(width)] = self.choice(
                [torch.nan, torch.inf]
            )
        return x

    def int8(self, *shape: int) -> Tensor:
        """Draws int8 values. Odd seeds give only -128 and 127, which saturate narrow sums."""
        values = self.integers(-128, 128, *shape, dtype=torch.int8)
        return torch.where(values < 0, -128, 127).to(torch.int8) if self.seed % 2 else values


Maker = Callable[[Draw], Case]
MAKERS: dict[str, Maker] = {}


def cases_of(name: str) -> Callable[[Maker], Maker]:
    """Registers the decorated function as the maker of an op's cases."""

    def register(maker: Maker) -> Maker:
        MAKERS[name] = maker
        return maker

    return register


def sum_roundings(terms: int) -> float:
    """The tolerance of a float32 sum. Its error grows as a random walk, on both sides."""
    return 2 * terms**0.5 + 8
