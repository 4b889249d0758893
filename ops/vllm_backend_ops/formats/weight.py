"""What every weight format provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

FORMATS: dict[str, type["Weight"]] = {}


class Stored(NamedTuple):
    """Describes a tensor that a checkpoint holds for each linear."""

    dtype: torch.dtype
    dims: tuple[str, ...]
    """Each is `outputs`, `inputs` or `groups`. With none, every rank holds it whole."""
    optional: bool = True
    block: tuple[int, int] = 1, 1
    """This many neighbouring inputs take this many elements. Without `dims`, there is one block."""
    shard: Callable[[Tensor, range, int], Tensor] | None = None
    """For rows that tell their own width, this checks them and keeps a rank's range of inputs."""


class Int8Input(NamedTuple):
    """How an input is smoothed and rotated as it is quantized: the last arguments of those ops."""

    smooth: Tensor
    rotation: int


@dataclass(frozen=True)
class Weight(ABC):
    """A linear's weight. The fields of a format are tensors, integers or None."""

    format: ClassVar[str] = ""
    """Its name in the experts op. A wrapper around another weight has none."""
    stored: ClassVar[Mapping[str, Stored]] = {}
    """The tensors from which `load` makes it. The one called `qweight` goes through `pack`."""

    def __init_subclass__(cls) -> None:
        if cls.format:
            FORMATS[cls.format] = cls

    @classmethod
    def sample(cls) -> Tensor:
        """Returns a `qweight` whose packed bytes differ between any two ways of packing."""
        stored = cls.stored["qweight"]
        values = torch.arange(256 * 256 * stored.block[1], device="cpu") % 251
        return values.to(stored.dtype).view(256, -1)

    @classmethod
    def pack(cls, qweight: Tensor) -> Tensor:
        """Lays the stored values out as the kernels read them."""
        return qweight

    @classmethod
    def load(cls, tensors: Mapping[str, Tensor], inputs: range) -> "Weight":
        """Makes the weight of a checkpoint's tensors, of which this rank has these `inputs`.

        A ValueError begins with a tensor's name.
        """
        raise NotImplementedError

    @property
    def int8_input(self) -> Int8Input | None:
        """If set, the norm or activation before this linear may quantize its input."""
        return None

    @abstractmethod
    def linear(
        self, x: Tensor, x_scales: Tensor | None, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        """Returns x · weightᵀ + bias + residual. With `x_scales`, `x` is as `int8_input` asks."""

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the rows that int32 `ids` name, in a format that can serve as an embedding."""
        raise NotImplementedError

    @classmethod
    def of_expert(cls, stacked: Sequence[Tensor | None], index: int) -> Self:
        """Takes one expert's weight out of what `stack` returned."""
        own = (each if each is None else each[index] for each in stacked)
        return cls(*(each if each is None or each.ndim else int(each) for each in own))


def can_stack(weights: Sequence[Weight]) -> bool:
    """Tells whether the experts' weights have one format, with the same options."""

    def layout(weight: Weight) -> tuple[Any, ...]:
        shapes = (getattr(each, "shape", each is None) for each in _fields(weight))
        return weight.format, getattr(weight, "rotation", None), *shapes

    return bool(weights[0].format) and len(set(map(layout, weights))) == 1


def stack(weights: Sequence[Weight]) -> list[Tensor | None]:
    """Returns each field of the experts' weights as one tensor, as the experts op takes them."""
    return [stack_field(field) for field in zip(*map(_fields, weights), strict=True)]


def stack_field(values: Sequence[Any]) -> Tensor | None:
    """Makes tensors into views of the result. Those that are mapped from a file stay there."""
    if not isinstance(values[0], Tensor):
        return None if values[0] is None else torch.tensor(values, dtype=torch.int32)
    first = values[0].data
    step = values[1].storage_offset() - first.storage_offset() if values[1:] else 0
    if step > 0 and all(
        each.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        and each.data_ptr() == first.data_ptr() + index * step * first.element_size()
        for index, each in enumerate(values)
    ):
        return first.as_strided((len(values), *first.shape), (step, *first.stride()))
    stacked = torch.stack([each.data for each in values])
    for each, view in zip(values, stacked, strict=True):
        each.data = view
    return stacked


def _fields(weight: Weight) -> list[Any]:
    return [getattr(weight, field.name) for field in fields(weight)]
