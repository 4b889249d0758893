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
        frames = _conv_gelu(second, _conv_gelu(first, spectrogram.T.float()))
        return frames + table.get_parameter("weight")[: len(frames)]

    return stem


def _conv_gelu(conv: Any, frames: Tensor) -> Tensor:
    """Applies a Conv1d and GELU to [time, channels] frames, as a linear over each window."""
    padded = functional.pad(frames, (0, 0, *conv.padding * 2))
    windows = padded.unfold(0, *conv.kernel_size, *conv.stride).flatten(1)
    return ops.activation(ops.linear(windows, conv.weight.flatten(1), conv.bias), "gelu")
