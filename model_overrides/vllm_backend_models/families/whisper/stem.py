"""Turns a spectrogram into the rows that the encoder's layers take."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from vllm_backend_models.roles import Binder
from vllm_backend_ops import ops


def bind_stem(binder: Binder, encoder: nn.Module) -> Callable[[Tensor], Tensor]:
    first, second, table = (binder.claim(encoder, n) for n in ("conv1", "conv2", "embed_positions"))

    def stem(spectrogram: Tensor) -> Tensor:
        frames = _convolved(second, _convolved(first, spectrogram.T.float()))
        return frames + table.get_parameter("weight")[: len(frames)]

    return stem


def _convolved(conv: Any, frames: Tensor) -> Tensor:
    """It is a linear over each window of the frames, which are [time, channels]."""
    padded = functional.pad(frames, (0, 0, *conv.padding * 2))
    windows = padded.unfold(0, *conv.kernel_size, *conv.stride).flatten(1)
    return ops.activation(ops.linear(windows, conv.weight.flatten(1), conv.bias), "gelu")
