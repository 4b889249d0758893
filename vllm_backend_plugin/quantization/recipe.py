"""The maths that turns one float linear into a SmoothQuant one."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from vllm_backend_ops import ops

ALPHA = 0.5
LARGEST_ROTATION = 64


@dataclass(frozen=True)
class InputTransform:
    """What a layer does to its input before rounding it. The weights get the inverse."""

    smooth: Tensor
    rotation: int

    @classmethod
    def fit(cls, weight: Tensor, input_peaks: Tensor | None, shards: int) -> Self:
        """`input_peaks` is max |x| for each input; `shards` is how many ranks split the inputs."""
        inputs = weight.shape[1]
        rotation = math.gcd(LARGEST_ROTATION, inputs // shards)
        if input_peaks is None:  # calibration never reached the layer
            return cls(torch.ones(inputs, dtype=torch.float32), rotation)
        weight_peaks = torch.maximum(weight.amax(dim=0), -weight.amin(dim=0)).float()
        return cls(_floored(weight_peaks) ** (1 - ALPHA) / _floored(input_peaks) ** ALPHA, rotation)

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        """The checkpoint's tensors for an [outputs, inputs] weight."""
        # The rotation is orthonormal, so turning both sides of a dot product leaves it unchanged.
        qweight, scales = ops.quantize(weight.contiguous(), 1 / self.smooth, self.rotation)
        return {
            "qweight": qweight,
            "per_channel_scale": scales,
            "smooth": self.smooth.clone(),
            "rotation_block": torch.tensor([self.rotation], dtype=torch.int32),
        }


def _floored(peaks: Tensor) -> Tensor:
    """A channel that was all but silent would get a factor that makes it an outlier later."""
    return peaks.clamp(min=max(peaks.median().item() / 100, 1e-8))
