"""Lets a recorded step hold work that is no kernel, such as a sum over the network."""

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

Pause = Callable[[Callable[..., object], tuple[Tensor, ...]], None]

recording_pause: ContextVar[Pause | None] = ContextVar("recording_pause", default=None)
"""A recorder that can replay in pieces sets it. To any other, the work is an obstacle."""


def between_kernels(work: Callable[..., object], *tensors: Tensor) -> None:
    """Calls `work(*tensors)` now, and at this place in each replay.

    It may leave its results only in those tensors.
    """
    if pause := recording_pause.get():
        pause(work, tensors)
    else:
        work(*tensors)
