from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vllm_backend_models.blocks.norm import Norm
from vllm_backend_ops import ops


@dataclass(frozen=True, slots=True)
class Join:
    """Adds a branch to the residual, where that takes more than its last linear can do."""

    norm: Norm | None = None
    scale: float = 1.0
    residual_scale: float = 1.0

    def __call__(self, branch: Tensor, residual: Tensor) -> Tensor:
        normed: Any = branch if self.norm is None else self.norm(branch)
        return ops.scaled_add(normed, self.scale, residual, self.residual_scale)
