from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from vllm_backend_models.family import NotExpressibleError
from vllm_backend_ops import ops


@dataclass(frozen=True, slots=True)
class Int8Weight:
    packed: Tensor
    scales: Tensor
    smooth: Tensor
    """With `rotation`, how the input must be prepared as it is quantized."""
    rotation: int


Product = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
"""Any other quantized weight: the linear of a float input, a bias and a residual."""


@runtime_checkable
class Int8LinearMethod(Protocol):
    """A vLLM quantization method whose layers run on our ops."""

    def int8_weight(self, layer: nn.Module) -> Int8Weight | Product: ...


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Tensor | Int8Weight | Product
    bias: Tensor | None = None
    rank: int | None = None
    """Set if the tensor-parallel ranks' outputs must be summed."""

    @property
    def int8(self) -> Int8Weight | None:
        """Set if a fused op may quantize the input."""
        return self.weight if isinstance(self.weight, Int8Weight) else None

    def unsummed(self) -> "Linear":
        """Returns this rank's term of the sum, for a caller that has more to add to it."""
        return Linear(self.weight, None if self.rank else self.bias)

    def __call__(
        self, x: Tensor, scales: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`x` is float, or int8 with its `scales` if a fused op has quantized it for this layer."""
        weight = self.weight
        bias, residual = (None, None) if self.rank else (self.bias, residual)
        if isinstance(weight, Int8Weight):
            dtype = torch.float32
            if scales is None:
                dtype = x.dtype
                x, scales = ops.quantize(x, weight.smooth, weight.rotation)
            y = ops.int8_linear(x, scales, weight.packed, weight.scales, bias, residual, dtype)
        elif isinstance(weight, Tensor):
            y = ops.linear(x, weight, bias, residual)
        else:
            y = weight(x, bias, residual)
        return y if self.rank is None else tensor_model_parallel_all_reduce(y)


def column_linear(module: nn.Module) -> Linear:
    """A linear of which each tensor-parallel rank computes some outputs."""
    base = without_adapters(module)
    if not isinstance(base, ColumnParallelLinear):
        raise NotExpressibleError(f"{module} is no column-parallel linear")
    own = Linear(_adapted_weight(module), base.bias)
    if base.gather_output and base.tp_size > 1:
        return Linear(lambda x, *_: tensor_model_parallel_all_gather(own(x)))
    return own


def row_linear(module: nn.Module) -> Linear:
    """A linear of which each tensor-parallel rank takes some inputs."""
    base = without_adapters(module)
    if not (isinstance(base, RowParallelLinear) and base.reduce_results):
        raise NotExpressibleError(f"{module} is no row-parallel linear that sums its outputs")
    weight, rank, ranks = _adapted_weight(module), base.tp_rank, base.tp_size
    if base.input_is_parallel or ranks == 1:
        return Linear(weight, base.bias, rank if ranks > 1 else None)

    def of_own_inputs(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        return Linear(weight, bias)(x.chunk(ranks, dim=1)[rank], None, residual)

    return Linear(of_own_inputs, base.bias, rank)


def without_adapters(module: nn.Module) -> nn.Module:
    return module.base_layer if isinstance(module, BaseLayerWithLoRA) else module


def _adapted_weight(module: Any) -> Tensor | Int8Weight | Product:
    weight = _weight(without_adapters(module))
    if not isinstance(module, BaseLayerWithLoRA):
        return weight

    # Adapters need the float input, so no fused op may quantize it.
    def adapted(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        return module._apply_lora_to_output(x, Linear(weight, bias)(x, None, residual))

    return adapted


def replicated_linear(module: nn.Module) -> Linear:
    if not isinstance(module, ReplicatedLinear):
        raise NotExpressibleError(f"{module} is no linear that every rank holds whole")
    return Linear(_weight(module), module.bias)


def _weight(module: LinearBase) -> Tensor | Int8Weight | Product:
    method = module.quant_method
    if isinstance(method, Int8LinearMethod):
        return method.int8_weight(module)
    if isinstance(method, UnquantizedLinearMethod):
        return module.weight
    raise NotExpressibleError(f"{module.prefix} is quantized by {type(method).__name__}")
