"""Lazy views of a GGUF model's tensors, as the parameters of the original checkpoint."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_models.gguf.blocks import FLOAT_TYPES, QUANTIZED_TYPES, repack, repacked_bytes
from vllm_backend_models.gguf.header import DamagedFileError, StoredTensor
from vllm_backend_models.gguf.reading import opened
from vllm_backend_ops.formats.grouped_rows import Layout, decode, encode_floats

Shape = tuple[int, ...]

_WEIGHTS_AT_A_TIME = 1 << 20  # Their copies then stay in the processor's cache.


def read_rows(tensor: StoredTensor, rows: range, scale: float = 1) -> Tensor:
    """Reads some rows of a tensor: floats as stored, and quantized blocks as grouped rows."""
    with opened(tensor.path) as file:  # Mapping it would hold its pages beside the model's copy.
        file.seek(tensor.offset + rows.start * tensor.row_bytes)

        def take(count: int) -> np.ndarray:
            stored = np.empty((count, tensor.row_bytes), np.uint8)
            if file.readinto(stored.data) < stored.nbytes:
                raise DamagedFileError(tensor.path, f"it ends inside {tensor.name}")
            return stored

        if dtype := FLOAT_TYPES.get(tensor.type_name):
            floats = torch.from_numpy(take(len(rows))).view(dtype)
            if len(tensor.shape) == 1 and not floats.isfinite().all():
                raise DamagedFileError(tensor.path, f"the values of {tensor.name} are not finite")
            return floats
        step, result = max(1, _WEIGHTS_AT_A_TIME // tensor.shape[-1]), torch.empty(0)
        for first in range(0, len(rows), step):
            stored = take(min(step, len(rows) - first))
            try:
                piece = repack(tensor.type_name, stored, scale)
            except FloatingPointError:
                cause = f"the scales of {tensor.name} are not finite"
                raise DamagedFileError(tensor.path, cause) from None
            result = result if first else piece.new_empty(len(rows), piece.shape[1])
            result[first : first + step] = piece
        return result


@dataclass(frozen=True)
class Parameter:
    """A lazily read tensor. If it is quantized, its rows can be reordered, but not its columns."""

    stored: StoredTensor
    """The tensor that it comes from, or the first of them."""
    shape: Shape
    type_name: str
    read: Callable[[int | None], Tensor]
    """Reads the values. Its argument is an index into a stack of experts, or else None."""
    is_widened: bool = False
    """Whether it holds dequantized weights in float32, which a narrower dtype would round."""
    scale: StoredTensor | None = None
    """The scale of a whole NVFP4 matrix, or of each expert's, which `read` applies."""
    row_bytes: int | None = None
    """If it is read as grouped rows, the memory that one takes on average."""

    @classmethod
    def of(
        cls, stored: StoredTensor, rows: slice | None = None, scale: StoredTensor | None = None
    ) -> "Parameter":
        """Wraps a stored tensor. `rows` selects rows of the matrix, or of each expert's."""

        def read(expert: int | None) -> Tensor:
            leading = stored.shape[expert is not None : -1]
            count, index = math.prod(leading), expert or 0
            own = range(index * count, (index + 1) * count)
            factor = float(read_rows(scale, range(1))[0, index]) if scale else 1
            if rows is None:
                return read_rows(stored, own, factor).view(*leading, -1)
            return read_rows(stored, own[rows], factor)

        shape = stored.shape
        if rows is not None:
            shape = *shape[:-2], len(range(shape[-2])[rows]), shape[-1]
        kind = stored.type_name
        row_bytes = repacked_bytes(kind, shape[-1]) if kind in QUANTIZED_TYPES else None
        return cls(stored, shape, kind, read, scale=scale, row_bytes=row_bytes)

    @property
    def is_quantized(self) -> bool:
        """Whether it is read as grouped rows, as are floats that are fused with quantized ones."""
        return self.row_bytes is not None

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Parameter":
        return replace(self, read=lambda expert: change(self.read(expert)))

    def reshaped(self, *shape: int) -> "Parameter":
        return replace(self.changed(lambda values: values.view(shape)), shape=shape)

    def flattened(self) -> "Parameter":
        return self.reshaped(math.prod(self.shape))

    def in_rows(self) -> "Parameter":
        """Gives a matrix, or a stack of them, as grouped rows. Floats keep their type."""
        if self.is_quantized:
            return self
        row_bytes = repacked_bytes(self.type_name, self.shape[-1])
        return replace(self.changed(encode_floats), row_bytes=row_bytes)

    def in_floats(self) -> "Parameter":
        return self.widened() if self.is_quantized else self

    def widened(self) -> "Parameter":
        """Gives the same weights in float32."""

        def decoded(rows: Tensor) -> Tensor:
            layout = Layout.of((rows := rows.flatten(0, -2))[0])
            return decode(layout, layout.body(rows))[:, : layout.inputs].reshape(self.shape)

        floats = self.changed(decoded if self.is_quantized else Tensor.float)
        return replace(floats, type_name="F32", is_widened=True, row_bytes=None)


def joined_rows(first: Parameter, second: Parameter) -> Parameter:
    """Concatenates two matrices' rows. Quantized rows carry their type, so the types may differ."""
    if len(first.shape) != 2 or first.shape[1:] != second.shape[1:]:
        raise misfit(first, second)
    if first.is_quantized or second.is_quantized:
        first, second = first.in_rows(), second.in_rows()

    def read(expert: int | None) -> Tensor:
        parts = first.read(expert), second.read(expert)
        width = max(part.shape[1] for part in parts)
        return torch.cat([functional.pad(part, (0, width - part.shape[1])) for part in parts])

    rows = first.shape[0] + second.shape[0]
    held = sum(each.shape[0] * (each.row_bytes or 0) for each in (first, second))
    return replace(
        first, shape=(rows, first.shape[1]), read=read, row_bytes=-(-held // rows) or None
    )


def misfit(first: Parameter, second: Parameter) -> DamagedFileError:
    cause = f"the shape of {first.stored.name} does not fit that of {second.stored.name}"
    return DamagedFileError(first.stored.path, cause)


class Parameters(dict[str, Parameter]):
    """A model's parameters by their whole names. Each method acts on all the layers."""

    def matching(self, ending: str) -> list[str]:
        """Lists the names whose end matches the regular expression `ending`."""
        pattern = re.compile(f"(?:{ending})$")
        return [name for name in self if pattern.search(name)]

    def change(self, ending: str, change: Callable[[Parameter], Parameter]) -> None:
        for name in self.matching(ending):
            self[name] = change(self[name])

    def change_values(self, ending: str, change: Callable[[Tensor], Tensor]) -> None:
        self.change(ending, lambda parameter: parameter.changed(change))

    def split(self, whole: str, first: str, second: str, count: int | None = None) -> None:
        """Splits a module in two by its stored rows, after `count` rows or else in halves."""
        for name in self.matching(rf"\.{whole}\.weight"):
            if len((stored := self[name].stored).shape) > 1:
                parent, edge = name.removesuffix(f"{whole}.weight"), count or stored.shape[-2] // 2
                scale = self[name].scale
                self[f"{parent}{first}.weight"] = Parameter.of(stored, slice(edge), scale)
                self[f"{parent}{second}.weight"] = Parameter.of(stored, slice(edge, None), scale)
                del self[name]

    def join(
        self,
        first: str,
        second: str,
        whole: str,
        joined: Callable[[Parameter, Parameter], Parameter] = joined_rows,
    ) -> None:
        """Fuses two modules into one. One that lacks its partner is left for the shape check."""
        for name in self.matching(rf"\.{first}\.weight"):
            parent = name.removesuffix(f"{first}.weight")
            if partner := self.pop(f"{parent}{second}.weight", None):
                self[f"{parent}{whole}.weight"] = joined(self.pop(name), partner)
