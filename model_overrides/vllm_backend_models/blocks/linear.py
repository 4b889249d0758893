"""A linear of the fused decoder, and the wrappers that give a weight LoRA or several ranks."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from vllm_backend_models.roles import NotExpressibleError, without_lora
from vllm_backend_ops.formats.floats import FloatWeight
from vllm_backend_ops.formats.weight import Weight


@runtime_checkable
class WeightSource(Protocol):
    """A vLLM quantization method whose layer runs on our ops."""

    def loaded_weight(self) -> Weight: ...


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Weight
    bias: Tensor | None = None
    rank: int | None = None
    """This tensor-parallel rank, if the ranks' outputs must be summed."""

    def __call__(
        self, x: Tensor, x_scales: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Applies the linear to floats, or to int8 values and their `x_scales`."""
        bias, residual = (None, None) if self.rank else (self.bias, residual)
        y = self.weight.linear(x, x_scales, bias, residual)
        return y if self.rank is None else tensor_model_parallel_all_reduce(y)


@dataclass(frozen=True)
class WithLora(Weight):
    """Adds each token's adapter. That needs the float input, so no fused op may quantize it."""

    base: Weight
    module: Any

    def linear(self, x: Tensor, *rest: Any) -> Tensor:
        return self.module._apply_lora_to_output(x, self.base.linear(x, *rest))


@dataclass(frozen=True)
class AllGathered(Weight):
    """A column-parallel weight whose outputs are gathered from all ranks."""

    shard: Linear

    def linear(self, x: Tensor, *_: Any) -> Tensor:
        return tensor_model_parallel_all_gather(self.shard(x))


@dataclass(frozen=True)
class InputShard(Weight):
    """A row-parallel weight that takes this rank's columns of an unsharded input."""

    shard: Weight
    rank: int
    ranks: int

    def linear(self, x: Tensor, *rest: Any) -> Tensor:
        return self.shard.linear(x.chunk(self.ranks, dim=1)[self.rank], *rest)


@dataclass(frozen=True)
class InputsGathered(Weight):
    """A weight that gathers all ranks' inputs, since its reordered columns span them all."""

    shard: Weight

    def linear(self, x: Tensor, *rest: Any) -> Tensor:
        return self.shard.linear(tensor_model_parallel_all_gather(x), *rest)


def column_linear(module: nn.Module) -> Linear:
    """Binds a linear of which each tensor-parallel rank computes some outputs."""
    base = without_lora(module)
    if not isinstance(base, ColumnParallelLinear):
        raise NotExpressibleError(f"{module} is no column-parallel linear")
    own = Linear(_weight(module), base.bias)
    return Linear(AllGathered(own)) if base.gather_output and base.tp_size > 1 else own


def row_linear(module: nn.Module, summed: bool = True) -> Linear:
    """Binds a linear of which each tensor-parallel rank takes some inputs.

    Unless it is to be `summed`, it gives this rank's term, for a caller that has more to add to it.
    """
    base = without_lora(module)
    if not (isinstance(base, RowParallelLinear) and (base.reduce_results or not summed)):
        raise NotExpressibleError(f"{module} is no row-parallel linear that sums its outputs")
    weight, rank, ranks = _weight(module), base.tp_rank, base.tp_size
    if ranks == 1:
        return Linear(weight, base.bias)
    weight = weight if base.input_is_parallel else InputShard(weight, rank, ranks)
    return (
        Linear(weight, base.bias, rank) if summed else Linear(weight, None if rank else base.bias)
    )


def replicated_linear(module: nn.Module) -> Linear:
    if not isinstance(base := without_lora(module), ReplicatedLinear):
        raise NotExpressibleError(f"{module} is no linear that every rank holds whole")
    return Linear(_weight(module), base.bias)


def _weight(module: Any) -> Weight:
    if isinstance(module, BaseLayerWithLoRA):
        return WithLora(_weight(module.base_layer), module)
    if isinstance(method := module.quant_method, WeightSource):
        return method.loaded_weight()
    if isinstance(method, UnquantizedLinearMethod):
        return FloatWeight(module.weight)
    raise NotExpressibleError(f"{module.prefix} is quantized by {type(method).__name__}")
