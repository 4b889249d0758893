"""Graph mode for the `cpu` backend: records a function's kernel calls, and replays them."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from vllm_backend_ops import _native
from vllm_backend_ops.op import OPS
from vllm_backend_ops.pauses import Pause, recording_pause

_ALLOCATIONS = torch.ops.aten.empty.memory_format, torch.ops.aten.new_empty.default


@dataclass(frozen=True)
class Graph:
    """Recorded kernel calls. A replay reads and writes the same addresses as the recording."""

    native: Any
    memory: Sequence[Tensor]
    """Keeps alive every tensor that the calls point to."""
    obstacle: str | None
    """The torch op that prevents a replay, if the function called one. The graph is then empty."""

    def replay(self) -> None:
        if self.obstacle:
            raise RuntimeError(f"This graph cannot be replayed, because it needs {self.obstacle}.")
        self.native.replay()


class Recorder:
    """Records graphs that share one memory pool, so a graph's results last until another runs."""

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []

    def record(self, function: Callable[[], object]) -> Graph:
        """Runs the function, and returns a graph of the kernels that it called."""
        blocks = self._blocks.copy()  # The pool grows only for a graph that can be replayed.
        native, mode = _native.Graph(), _RecordingMode(blocks)
        inputs: list[Tensor] = []

        def keep_inputs(*args: Any, **kwargs: Any) -> None:
            if mode.obstacle:
                return
            own = set(map(_address, blocks))
            tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
            inputs.extend(each.detach() for each in tensors if _address(each) not in own)

        def pause(work: Callable[..., object], tensors: tuple[Tensor, ...]) -> None:
            with _disable_current_modes(), _pause_handler(None):
                known = len(inputs)
                native.call_between(partial(work, *map(mode.pool_alias, tensors)))
                del inputs[known:]  # The ops that the work calls are not in the graph.

        with ExitStack() as stack:
            stack.enter_context(_pause_handler(pause))
            for op in OPS.values():
                stack.enter_context(op.observed(keep_inputs))
            with mode:
                native.record(function)
        if mode.obstacle:
            return Graph(_native.Graph(), (), mode.obstacle)
        self._blocks = blocks
        return Graph(native, inputs + blocks, None)


@contextmanager
def _pause_handler(pause: Pause | None) -> Iterator[None]:
    before = recording_pause.set(pause)
    try:
        yield
    finally:
        recording_pause.reset(before)


class _RecordingMode(TorchDispatchMode):
    """Serves torch's allocations from the pool `blocks`, and detects any computation by torch."""

    def __init__(self, blocks: list[Tensor]) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self._blocks = blocks
        self._loans: dict[int, weakref.ref[Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, to hide us from it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self.obstacle:
            return result
        if func in _ALLOCATIONS:
            return self._borrow(result.shape, result.dtype) if result.numel() else result
        results = result if isinstance(result, list | tuple) else [result]
        if not (func.is_view and all(_address(each) == _address(args[0]) for each in results)):
            self.obstacle = str(func)
        return result

    def pool_alias(self, tensor: Tensor) -> Tensor:
        """Returns a view of the same memory that does not stop the pool from reusing its block."""
        for block in self._blocks:
            if _address(block) == _address(tensor):
                place = tensor.shape, tensor.stride(), tensor.storage_offset()
                return block.view(tensor.dtype).as_strided(*place)
        return tensor

    def _borrow(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Returns a tensor in a free block of the pool, which grows if it has none of that size."""
        count = math.prod(shape)
        size = 1 << (count * dtype.itemsize - 1).bit_length()  # few sizes, so that graphs share
        free = (i for i, b in enumerate(self._blocks) if len(b) == size and not self._on_loan(i))
        if (index := next(free, len(self._blocks))) == len(self._blocks):
            with torch.inference_mode(False):
                self._blocks.append(torch.empty(size, dtype=torch.uint8))
        # The array lives exactly as long as some tensor uses this loan.
        loan = self._blocks[index].numpy()
        self._loans[index] = weakref.ref(loan)
        return torch.frombuffer(loan, dtype=dtype, count=count).view(shape)

    def _on_loan(self, index: int) -> bool:
        return index in self._loans and self._loans[index]() is not None


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
