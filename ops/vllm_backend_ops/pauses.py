"""Lets a recorded step pause for Python work between kernels, such as a gloo all-reduce."""

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

Pause = Callable[[Callable[..., object], tuple[Tensor, ...]], None]

recording_pause: ContextVar[Pause | None] = ContextVar("recording_pause", default=None)
"""Set by a recorder that supports pauses. For other recorders, such work prevents a replay."""


def between_kernels(work: Callable[..., object], *tensors: Tensor) -> None:
    """Calls `work(*tensors)` now, and again at this point of each replay.

    `work` must write its results into those tensors, and nowhere else.
    """
    if pause := recording_pause.get():
        pause(work, tensors)
    else:
        work(*tensors)
