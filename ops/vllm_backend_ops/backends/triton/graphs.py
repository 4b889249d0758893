"""Graph mode on CUDA.

A capture runs nothing, so a function is called once, under capture, and its graph is then replayed.
A pause ends one CUDA graph and begins another. At work that cannot be captured, the graph so far is
replayed, and the function goes on eagerly.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from vllm_backend_ops.op import OPS
from vllm_backend_ops.pauses import recording_pause

Work = Callable[[], object]


class Capture(Protocol):
    """Collects the work that is sent to a device, in place of running it."""

    device_type: str

    def begin(self) -> None: ...

    def end(self) -> Work:
        """Returns a function that runs the work sent since `begin`."""

    def abandon(self) -> None:
        """Drops a capture that has failed."""


class CudaCapture:
    """Its graphs share one memory pool, so a graph's results last until another runs."""

    device_type = "cuda"

    def __init__(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        # Once a pool's last graph is gone, torch takes no more for it.
        self._first: torch.cuda.CUDAGraph | None = None

    def begin(self) -> None:
        self._graph, self._outer_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        torch.cuda.set_stream(self._stream)  # The default stream cannot be captured.
        # torch makes its generator's state here, which must stay writable out of inference mode.
        with torch.inference_mode(False):
            # The relaxed mode lets Triton load a kernel that it has only now compiled.
            self._graph.capture_begin(self._pool, capture_error_mode="relaxed")

    def end(self) -> Work:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                self._graph.capture_end()
        finally:
            torch.cuda.set_stream(self._outer_stream)
        self._first = self._first or self._graph
        return self._graph.replay

    def abandon(self) -> None:
        with suppress(RuntimeError):
            self.end()
        self._start_afresh()


@dataclass(frozen=True)
class Graph:
    """CUDA graphs and the pauses between them. A replay uses the addresses of the recording."""

    steps: Sequence[Work]
    inputs: Sequence[Tensor]
    """Keeps alive the tensors from outside the pool that the kernels point to."""
    obstacle: str | None = None

    def replay(self) -> None:
        if self.obstacle:
            raise RuntimeError(f"This graph cannot be replayed, because it needs {self.obstacle}.")
        for step in self.steps:
            step()


class Recorder:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture

    def record(self, function: Callable[[], object]) -> Graph:
        """Leaves the function's effects and results as one run would, and returns its graph."""
        recording = _Recording(self._capture)
        try:
            recording.run(function)
        except BaseException as error:
            if recording.obstacle:
                raise
            self._capture.abandon()
            if not isinstance(error, RuntimeError):
                raise
            # CUDA refused a call that torch did not show us, such as a wait. Nothing has run yet.
            # If the fault is the function's own, it is raised again here.
            function()
            reason = str(error).partition("\n")[0]
            return Graph((), (), f"a call that CUDA cannot capture ({reason})")
        if recording.obstacle:
            return Graph((), (), recording.obstacle)
        recording.catch_up()
        return Graph(recording.steps, recording.inputs)


class _Recording(TorchDispatchMode):
    """Captures one call of a function, and watches torch for work that a replay would leave out."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.steps: list[Work] = []
        self.inputs: list[Tensor] = []
        self._capture = capture
        self._pooled: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, to hide us from it

    def run(self, function: Callable[[], object]) -> None:
        self._capture.begin()
        with ExitStack() as stack:
            stack.callback(recording_pause.reset, recording_pause.set(self._pause))
            for op in OPS.values():
                stack.enter_context(op.observed(self._keep_inputs))
            with self:
                function()

    def catch_up(self) -> None:
        """Ends the capture, and runs all that it has put off."""
        self.steps.append(self._capture.end())
        outer = recording_pause.set(None)
        try:
            Graph(self.steps, ()).replay()
        finally:
            recording_pause.reset(outer)

    def _pause(self, work: Callable[..., object], tensors: tuple[Tensor, ...]) -> None:
        if self.obstacle:
            work(*tensors)
            return
        with _disable_current_modes():
            self.steps += self._capture.end(), partial(work, *tensors)
            self._capture.begin()

    def _keep_inputs(self, *args: Any, **kwargs: Any) -> None:
        if not self.obstacle:
            tensors = _tensors((args, kwargs))
            self.inputs += (each for each in tensors if _address(each) not in self._pooled)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.obstacle:
            return func(*args, **kwargs)
        with self:  # In inference mode, ops such as `item` and `to` come whole.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func.is_view:
            return func(*args, **kwargs)
        if _needs_the_host(func, args, kwargs, self._capture.device_type):
            self.obstacle = str(func)
            self.catch_up()
            return func(*args, **kwargs)
        self._keep_inputs(*args, **kwargs)
        result = func(*args, **kwargs)
        if not func._schema.is_mutable:
            self._pooled.update(map(_address, _tensors(result)))
        return result


def _needs_the_host(func: Any, args: Any, kwargs: Any, device_type: str) -> bool:
    """Tells whether a torch op computes on the host, copies to or from it, or waits for a value."""
    devices = [each.device for each in _tensors((args, kwargs))] + [kwargs.get("device")]
    if any(each is not None and each.type != device_type for each in devices):
        return True
    if func.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
        return any(each.dtype == torch.bool for each in _tensors(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))


def _tensors(values: Any) -> Iterator[Tensor]:
    return (each for each in tree_leaves(values) if isinstance(each, Tensor))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
