"""Linears whose stored tensors must be repacked before a weight format can take them."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from torch import Tensor

from vllm_backend_ops.formats.grouped_rows import encode_floats
from vllm_backend_plugin.weights.schemes.parameters import Scheme

NamedTensors = Iterable[tuple[str, Tensor]]


class Storage(ABC):
    """Says how a checkpoint stores one linear. A part is the last word of a tensor's name."""

    @property
    @abstractmethod
    def scheme(self) -> Scheme: ...

    @property
    @abstractmethod
    def packed_parts(self) -> Collection[str]:
        """The parts that only `qweight` needs, which a start that maps packed weights skips."""

    @property
    def joined_parts(self) -> Collection[str]:
        """All the parts that `qweight` is made from."""
        return self.packed_parts

    @abstractmethod
    def qweight(self, parts: Mapping[str, Tensor]) -> Tensor: ...

    def translate(self, part: str, tensor: Tensor) -> NamedTensors:
        """Yields what becomes of a part that is not packed."""
        yield part, tensor

    def missing(self, parts: Collection[str]) -> list[str]:
        return [part for part in self.joined_parts if part not in parts]


def repacked(
    stored: NamedTensors,
    storage_of: Callable[[str], Storage | None],
    floats_in_rows: Collection[str],
) -> Iterator[tuple[str, Tensor]]:
    """Yields each `qweight` as soon as its parts are here, which may lie in several files."""
    waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in stored:
        module, _, part = name.rpartition(".")
        is_float = part == "weight" and tensor.is_floating_point() and tensor.itemsize > 1
        if is_float and module in floats_in_rows:
            yield f"{module}.qweight", encode_floats(tensor)
            continue
        if is_float or not (storage := storage_of(module)):
            yield name, tensor
            continue
        if part not in storage.packed_parts:
            yield from ((f"{module}.{new}", each) for new, each in storage.translate(part, tensor))
        if part in storage.joined_parts:
            waiting[module][part] = tensor
            if len(waiting[module]) == len(storage.joined_parts):
                yield f"{module}.qweight", storage.qweight(waiting.pop(module))
