"""The `Op` class, and the decorator that declares an op from its PyTorch reference."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARY = torch.library.Library("vllm_backend", "DEF")

OPS: dict[str, "Op[Any, Any]"] = {}


class Op(Generic[P, R]):
    """A callable op: its PyTorch reference, its output allocator, and the kernel bound to it."""

    def __init__(
        self, reference: Callable[P, R], outputs: Callable[..., Any], mutates: tuple[str, ...] = ()
    ) -> None:
        self.name = reference.__name__
        self.__doc__ = reference.__doc__
        self.reference, self.outputs, self.mutates = reference, outputs, mutates
        self.kernel: Callable[P, R] = self._select_backend_and_run
        self.has_kernel = False
        """True if the selected backend has a kernel for it; False if the reference runs."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.kernel(*args, **kwargs)

    def _select_backend_and_run(self, *args: P.args, **kwargs: P.kwargs) -> R:
        from vllm_backend_ops.registry import select_backend  # which imports this module

        select_backend()
        return self.kernel(*args, **kwargs)

    @contextmanager
    def replaced(self, kernel: Callable[P, R]) -> Iterator[None]:
        """Runs `kernel` in place of this op, within the context. Select a backend first."""
        own, self.kernel = self.kernel, kernel
        try:
            yield
        finally:
            self.kernel = own

    def observed(self, observer: Callable[..., None]) -> AbstractContextManager[None]:
        """Calls `observer` with each call's arguments, in the context. Select a backend first."""
        kernel = self.kernel

        def observe_and_run(*args: P.args, **kwargs: P.kwargs) -> R:
            observer(*args, **kwargs)
            return kernel(*args, **kwargs)

        return self.replaced(observe_and_run)


def op(
    outputs: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Declares the decorated reference as an op, and registers it with torch.

    `outputs` takes the op's arguments, and allocates what it returns. Both the `cpu` backend and
    torch's tracing use it. `mutates` names the arguments that the op writes to.
    """

    def declare(reference: Callable[P, R]) -> Op[P, R]:
        declared = OPS[reference.__name__] = Op(reference, outputs, mutates)
        _LIBRARY.define(declared.name + torch.library.infer_schema(reference, mutates_args=mutates))
        _LIBRARY.impl(declared.name, declared.__call__, "CompositeExplicitAutograd")
        torch.library.register_fake(f"vllm_backend::{declared.name}", outputs, lib=_LIBRARY)
        return declared

    return declare


def like_first(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


def nothing(*_: Any) -> None:
    return None
