"""The maths that turns one float linear into a SmoothQuant one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

from vllm_backend_ops import ops
from vllm_backend_ops.formats.int8 import Int8Weight
from vllm_backend_ops.formats.weight import Weight
from vllm_backend_plugin.conversion.feedback import BlockFeedback, feedback_of
from vllm_backend_plugin.conversion.rounding import round_weight
from vllm_backend_plugin.weights.on_disk import DiskMemory


@dataclass(frozen=True, eq=False)
class InputTransform:
    """The smoothing and rotation of a linear's input before rounding. Weights get the inverse."""

    smooth: Tensor
    rotation: int
    mean: Tensor | None = None
    """The input's mean, if that is subtracted first."""
    static_step: float | None = None
    inputs: Sequence[Tensor] | None = None
    """Calibration inputs. If set, the weights get 4 bits, with error feedback from these."""

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        """Returns the checkpoint's tensors for an [outputs, inputs] weight."""
        # The rotation is orthonormal, so turning both sides of a dot product leaves it unchanged.
        if self.inputs is None:
            step = self.static_step or 1.0
            qweight, scales = ops.quantize(weight.contiguous(), 1 / self.smooth, self.rotation)
            tensors = {"qweight": qweight, "per_channel_scale": scales * step}
            tensors["scale_to_int" if self.static_step else "smooth"] = self.smooth / step
        else:
            tensors = round_weight(weight, self.smooth, self.rotation, _feedback(self))
        tensors["rotation_block"] = torch.tensor([self.rotation], dtype=torch.int32)
        if self.mean is not None:
            # On bfloat16 weights, the linear might round the mean.
            products = (
                ops.linear(self.mean[None], rows.float().contiguous())
                for rows in weight.split(1024)
            )
            mean_output = torch.cat([*products], dim=1)[0]
            tensors |= {"mean_input": self.mean, "mean_output": mean_output}
        return tensors

    def int8_weight(self, weight: Tensor, disk: DiskMemory | None = None) -> Weight:
        """Returns the weight as a server would load it, packed in memory or else on `disk`."""
        tensors = self.quantize(weight)
        packed = Int8Weight.pack(tensors["qweight"])
        tensors["qweight"] = disk.empty_like(packed).copy_(packed) if disk else packed
        return Int8Weight.load(tensors, range(weight.shape[1]))

    def steps(self, x: Tensor) -> Tensor:
        """Returns the quantization step of each row of `x`, under per-token scaling."""
        centred = x if self.mean is None else x - self.mean
        return ops.quantize(centred, self.smooth, self.rotation)[1]

    def with_step(self, step: float) -> Self:
        return replace(self, static_step=max(step, 1e-12))


@lru_cache(maxsize=2)  # The parts of a fused linear share it, and o_proj comes between k and q.
def _feedback(transform: InputTransform) -> list[BlockFeedback] | None:
    inputs = transform.inputs or []
    if transform.mean is not None:
        inputs = [each - transform.mean.to(each.dtype) for each in inputs]
    return feedback_of(inputs, transform.smooth, transform.rotation)


forget_feedback = _feedback.cache_clear


class Channels:
    """Running statistics of each channel (column), over all the rows that it observes."""

    def __init__(self, x: Tensor) -> None:
        self._lowest = self._highest = x[0].float()
        self._sums = self._squares = torch.zeros(x.shape[1], dtype=torch.float64)
        self.rows = 0
        self.mean: Tensor | None = None
        self.observe(x)

    def observe(self, x: Tensor) -> None:
        for rows in map(Tensor.float, x.split(1024)):
            self._lowest = torch.minimum(self._lowest, rows.amin(dim=0))
            self._highest = torch.maximum(self._highest, rows.amax(dim=0))
            self._sums = self._sums + rows.sum(dim=0)
            self._squares = self._squares + rows.square().sum(dim=0)
        self.rows += len(x)

    def centre(self) -> None:
        """Makes later statistics relative to each channel's mean."""
        self.mean = (self._sums / self.rows).float()

    @property
    def peaks(self) -> Tensor:
        origin = 0 if self.mean is None else self.mean
        return torch.maximum(self._highest - origin, origin - self._lowest)

    @property
    def squares(self) -> Tensor:
        of_mean = 0 if self.mean is None else self._sums.square() / self.rows
        return (self._squares - of_mean).clamp(min=0).float()

    def sizes(self, mixed: bool) -> Tensor:
        """Returns each channel's peak, or its RMS if a rotation has `mixed` the channels."""
        return _floored((self.squares / self.rows).sqrt() if mixed else self.peaks)


def smoothing(weights: Channels, inputs: Channels, alpha: float, mixed: bool) -> Tensor:
    return weights.sizes(mixed) ** (1 - alpha) / inputs.sizes(mixed) ** alpha


def with_random_signs(factors: Tensor) -> Tensor:
    """Flips half of the factors, so that no rotation gathers what all channels share into one."""
    flips = torch.randint(2, factors.shape, generator=torch.Generator().manual_seed(0))
    return factors * (1 - 2 * flips)


def _floored(sizes: Tensor) -> Tensor:
    """Raises tiny sizes, or a nearly silent channel's factor would make it an outlier later."""
    return sizes.clamp(min=max(sizes.median().item() / 100, 1e-8))


class Trial:
    """Tries transforms on a layer's inputs, to find the one that adds the least noise.

    Rounding to a step d adds noise whose variance goes with d squared. The inputs' noise is
    multiplied by the weights, and the weights' by the inputs; so no product need be computed.
    """

    def __init__(self, candidates: list[InputTransform]) -> None:
        self._candidates = candidates
        self._largest_steps = self._squared_steps = torch.zeros(len(candidates))

    def observe(self, x: Tensor) -> None:
        steps = torch.stack([candidate.steps(x) for candidate in self._candidates])
        self._largest_steps = torch.maximum(self._largest_steps, steps.amax(dim=1))
        self._squared_steps = self._squared_steps + steps.square().sum(dim=1)

    def best(self, weight: Tensor, inputs: Channels, static: bool) -> InputTransform:
        columns = Channels(weight).squares
        steps = self._largest_steps.square() * inputs.rows if static else self._squared_steps

        def noise(index: int) -> float:
            smooth, rotation = self._candidates[index].smooth, self._candidates[index].rotation
            weight_steps = ops.quantize(weight, 1 / smooth, rotation)[1]
            of_weights = weight_steps.square().sum() * (inputs.squares * smooth.square()).sum()
            return float(steps[index] * (columns / smooth.square()).sum() + of_weights)

        index = min(range(len(self._candidates)), key=noise)
        chosen = self._candidates[index]
        return chosen.with_step(float(self._largest_steps[index])) if static else chosen
