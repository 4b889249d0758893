"""The base class of the weight formats, and the stacking of experts' weights."""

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
    """(inputs, elements): that many adjacent inputs are stored in that many elements.

    A tensor without `dims` is one block.
    """
    shard: Callable[[Tensor, range, int], Tensor] | None = None
    """Checks and shards self-describing rows, given a rank's range of inputs and their total."""


class Int8Input(NamedTuple):
    """The `smooth` and `rotation` arguments with which a linear's input must be quantized."""

    smooth: Tensor
    rotation: int


@dataclass(frozen=True)
class Weight(ABC):
    """A linear's weight. The fields of a format are tensors, integers or None."""

    format: ClassVar[str] = ""
    """The format's name in the experts op. It is empty for a wrapper around another weight."""
    stored: ClassVar[Mapping[str, Stored]] = {}
    """The checkpoint tensors that `load` takes. The one called `qweight` goes through `pack`."""

    def __init_subclass__(cls) -> None:
        if cls.format:
            FORMATS[cls.format] = cls

    @classmethod
    def sample(cls) -> Tensor:
        """Returns a test `qweight`. Its packed bytes identify the packing, for the weight cache."""
        stored = cls.stored["qweight"]
        values = torch.arange(256 * 256 * stored.block[1], device="cpu") % 251
        return values.to(stored.dtype).view(256, -1)

    @classmethod
    def pack(cls, qweight: Tensor) -> Tensor:
        """Lays the stored values out as the kernels read them."""
        return qweight

    @classmethod
    def load(cls, tensors: Mapping[str, Tensor], inputs: range) -> "Weight":
        """Builds the weight from a checkpoint's tensors. `inputs` is this rank's range of inputs.

        The message of any ValueError begins with the name of the faulty tensor.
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
        """Returns x · weightᵀ + bias + residual.

        With `x_scales`, `x` is already quantized as `int8_input` specifies.
        """

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Looks up the rows of int32 `ids`. Only formats that serve as embeddings have it."""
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
    """Stacks one field of the experts' weights, and makes the originals views of the result.

    Tensors that already lie evenly spaced in one storage, such as a mapped file, are not copied.
    """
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
