"""Norms, and the joining of a branch to the residual."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, LayerNorm, RMSNorm

from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_ops import ops
from vllm_backend_ops.formats.weight import Int8Input


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    eps: float
    quantizes: Int8Input | None = None
    """If set, the norm returns int8 values and their scales."""
    subtracts_mean: bool = False
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        weight, eps, quantizes = self.weight, self.eps, self.quantizes
        if quantizes is None:
            if self.subtracts_mean:
                return ops.layer_norm(x, weight, self.bias, eps)
            return ops.rms_norm(x, weight, eps)
        if self.subtracts_mean:
            return ops.layer_norm_quant(x, weight, self.bias, eps, None, *quantizes)
        return ops.rms_norm_quant(x, weight, eps, None, *quantizes)


class NoNorm:
    """The identity, for a branch with no norm before it."""

    quantizes = None

    def __call__(self, x: Tensor) -> Tensor:
        return x


def norm(module: nn.Module, quantizes: Int8Input | None = None) -> Norm:
    if isinstance(module, GemmaRMSNorm):
        return Norm(module.weight.float() + 1, module.variance_epsilon, quantizes)
    if isinstance(module, RMSNorm) and module.variance_size_override is None:
        return Norm(module.weight, module.variance_epsilon, quantizes)
    if type(module) is nn.LayerNorm or isinstance(module, LayerNorm):
        return Norm(module.weight, module.eps, quantizes, subtracts_mean=True, bias=module.bias)
    raise NotExpressibleError(f"{module} is no plain RMSNorm or LayerNorm")


@dataclass(frozen=True)
class LastNorm:
    """Describes a norm that ends a layer, as BERT's does."""

    path: str

    def bind(self, binder: Binder, layer: nn.Module) -> Callable[..., Any]:
        bound = norm(binder.claim(layer, self.path))
        return lambda _batch, x: bound(x)


def head_norms(query: nn.Module, key: nn.Module, head_size: int) -> tuple[Norm, Norm]:
    """Returns the norms of each query and key head, if the rotary op can apply them."""
    norms = norm(query), norm(key)
    for module, each in zip((query, key), norms, strict=True):
        if each.subtracts_mean or each.weight.shape != (head_size,):
            raise NotExpressibleError(f"its heads are normed by {module}, no RMSNorm of one head")
    if norms[0].eps != norms[1].eps:
        raise NotExpressibleError("its queries and keys are normed with different epsilons")
    return norms


@dataclass(frozen=True, slots=True)
class Join:
    """Adds a branch to the residual with a norm or scales, which its last linear cannot fuse."""

    norm: Norm | None = None
    scale: float = 1.0
    residual_scale: float = 1.0

    def __call__(self, branch: Tensor, residual: Tensor) -> Tensor:
        normed: Any = branch if self.norm is None else self.norm(branch)
        return ops.scaled_add(normed, self.scale, residual, self.residual_scale)
