from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from vllm_backend_models.blocks.linear import Linear
from vllm_backend_ops import PerToken, compute_in_loop, ops


@dataclass(frozen=True, slots=True)
class Mlp:
    up: Linear
    down: Linear
    activation: str
    gated: bool
    chunk_tokens: int

    def unsummed(self) -> Self:
        return replace(self, down=self.down.unsummed())

    def __call__(
        self, x: Tensor, residual: Tensor | None, smooth_quant_scale: Tensor | None = None
    ) -> Tensor:
        return compute_in_loop(
            self._chunk,
            x,
            self.chunk_tokens,
            scales=PerToken(smooth_quant_scale),
            residual=PerToken(residual),
        )

    def _chunk(self, x: Tensor, scales: Tensor | None, residual: Tensor | None) -> Tensor:
        up = self.up(x, scales)
        if (down := self.down.int8) is None:
            activate = ops.gated_activation if self.gated else ops.activation
            return self.down(activate(up, self.activation), None, residual)
        fused = ops.gated_activation_quant if self.gated else ops.activation_quant
        return self.down(*fused(up, self.activation, down.smooth, down.rotation), residual)
