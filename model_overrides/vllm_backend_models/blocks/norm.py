from dataclasses import dataclass

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_backend_models.blocks.linear import Int8Weight
from vllm_backend_models.family import NotExpressibleError
from vllm_backend_ops import ops


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    eps: float
    feeds: Int8Weight | None = None
    """If set, the norm returns int8 values and their scales, ready for this weight."""

    def __call__(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if (feeds := self.feeds) is None:
            return ops.rms_norm(x, self.weight, self.eps)
        return ops.rms_norm_quant(x, self.weight, self.eps, None, feeds.smooth, feeds.rotation)


def norm(module: nn.Module, feeds: Int8Weight | None = None) -> Norm:
    if not isinstance(module, RMSNorm) or module.variance_size_override is not None:
        raise NotExpressibleError(f"{module} is no plain RMSNorm")
    return Norm(module.weight, module.variance_epsilon, feeds)
