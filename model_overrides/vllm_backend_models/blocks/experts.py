from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.logger import init_logger

from vllm_backend_models.blocks.linear import Int8Weight, Linear
from vllm_backend_models.blocks.mlp import Mlp
from vllm_backend_models.family import Routing
from vllm_backend_ops import PerToken, compute_in_loop, ops

logger = init_logger(f"vllm.{__name__}")


@dataclass(frozen=True, slots=True)
class Mixture:
    """Its parts leave the sum over tensor-parallel ranks to it, so that there is only one."""

    router: Linear
    routing: Routing
    experts: Callable[..., Tensor]
    shared: Mlp | None
    chunk_tokens: int
    rank: int | None

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        residual = None if self.rank else residual
        y = compute_in_loop(self._chunk, x, self.chunk_tokens, residual=PerToken(residual))
        return y if self.rank is None else tensor_model_parallel_all_reduce(y)

    def _chunk(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self.shared is not None:
            residual = self.shared(x, residual)
        return self.experts(x, *ops.route(self.router(x), *self.routing), residual=residual)


def mixture(
    router: Linear, routing: Routing, experts: Sequence[Mlp], shared: Mlp | None
) -> Mixture:
    first, parts = experts[0], [expert.unsummed() for expert in experts]
    shared = shared and shared.unsummed()
    return Mixture(router, routing, _experts(parts), shared, first.chunk_tokens, first.down.rank)


def _experts(parts: Sequence[Mlp]) -> Callable[..., Tensor]:
    gate_ups, downs = [part.up for part in parts], [part.down for part in parts]
    op: Callable[..., Tensor]
    if all(isinstance(linear.weight, Tensor) for linear in gate_ups + downs):
        op = ops.experts
    elif _rotate_alike(gate_ups) and _rotate_alike(downs):
        op = ops.int8_experts
    else:
        logger.info_once("No op fuses experts that are quantized this way, so they run in turn.")
        return partial(_in_turn, parts)
    arguments = _stacked_arguments("gate_up", gate_ups) | _stacked_arguments("down", downs)
    return partial(op, activation=parts[0].activation, **arguments)


def _rotate_alike(linears: Sequence[Linear]) -> bool:
    rotations = {linear.int8 and linear.int8.rotation for linear in linears}
    return len(rotations) == 1 and None not in rotations


def _in_turn(
    parts: Sequence[Mlp], x: Tensor, ids: Tensor, weights: Tensor, residual: Tensor | None
) -> Tensor:
    y = torch.zeros_like(x) if residual is None else residual.clone()
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        y[tokens] += parts[expert](x[tokens], None) * weights[tokens, choices, None]
    return y


def _stacked_arguments(name: str, linears: Sequence[Linear]) -> dict[str, Any]:
    biases = [linear.bias for linear in linears if linear.bias is not None]
    bias = {f"{name}_bias": _stack(biases) if biases else None}
    weights = [linear.weight for linear in linears if isinstance(linear.weight, Tensor)]
    if len(weights) == len(linears):
        return {name: _stack(weights), **bias}
    int8 = [linear.weight for linear in linears if isinstance(linear.weight, Int8Weight)]
    return {
        name: _stack([each.packed for each in int8]),
        f"{name}_scales": _stack([each.scales for each in int8]),
        f"{name}_smooth": _stack([each.smooth for each in int8]),
        f"{name}_rotation": int8[0].rotation,
        **bias,
    }


def _stack(parameters: Sequence[Tensor]) -> Tensor:
    """One tensor, of which the parameters become views. Those mapped from a file stay there."""
    first = parameters[0].data
    step = parameters[1].storage_offset() - first.storage_offset() if parameters[1:] else 0
    size = first.element_size()
    if step > 0 and all(
        each.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        and each.data_ptr() == first.data_ptr() + index * step * size
        for index, each in enumerate(parameters)
    ):
        return first.as_strided((len(parameters), *first.shape), (step, *first.stride()))
    stacked = torch.stack([parameter.data for parameter in parameters])
    for parameter, view in zip(parameters, stacked, strict=True):
        parameter.data = view
    return stacked
