"""All-reduce and all-gather that graphs can record, and whose results are batch-invariant."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.parallel_state import in_the_same_node_as

from vllm_backend_ops import ops
from vllm_backend_ops.hooks import Collectives
from vllm_backend_ops.op import Op
from vllm_backend_ops.pauses import between_kernels
from vllm_backend_ops.registry import active_device, load_backend
from vllm_backend_plugin.engine.distributed.exchange import CAPACITY, map_exchange

_FLOATS = torch.float32, torch.bfloat16, torch.float16


class OrderedCommunicator(DeviceCommunicatorBase):
    """Sums in rank order: over the devices' own links or one host's shared memory, else gloo."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._exchange: tuple[Tensor, Tensor] | None = None
        self._collectives: Collectives | None = None
        if not self.unique_name.startswith("tp:"):
            return
        if active_device().type != "cpu":
            self._collectives = load_backend().new_collectives(self.cpu_group)
            return
        # The ops' references make no promise of the order in which other cores see their writes.
        has_kernels = ops.sum_ranks.has_kernel and ops.gather_ranks.has_kernel
        if has_kernels and all(in_the_same_node_as(self.cpu_group)):
            self._exchange = map_exchange(self.cpu_group)

    def all_reduce(self, input_: Tensor) -> Tensor:
        if self._fits_exchange(input_):
            return self._through_exchange(ops.sum_ranks, input_)
        if self._collectives:
            return reduce(torch.add, self._collectives.all_gather(input_.contiguous()))
        between_kernels(self._sum_over_gloo, input_, out := input_.new_empty(input_.shape))
        return out

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        if self._collectives:
            return torch.cat([*self._collectives.all_gather(input_.contiguous())], dim)
        if dim not in (-1, input_.ndim - 1):
            return super().all_gather(input_.cpu(), dim).to(input_.device)
        if self._fits_exchange(input_):
            return self._through_exchange(ops.gather_ranks, input_)
        out = input_.new_empty(*input_.shape[:-1], self.world_size * input_.shape[-1])
        between_kernels(self._gather_over_gloo, input_, out)
        return out

    def _fits_exchange(self, x: Tensor) -> bool:
        fits = x.dtype in _FLOATS and x.ndim > 0 and 0 < x.shape[-1] <= CAPACITY
        return fits and self._exchange is not None

    def _through_exchange(self, op: Op[Any, Tensor], x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        timeout = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS  # vLLM itself ends a dead rank's peers.
        joined = op(rows, *self._exchange or (), self.rank_in_group, float(timeout))
        return joined.view(*x.shape[:-1], joined.shape[1])

    def _sum_over_gloo(self, x: Tensor, out: Tensor) -> None:
        # Gloo's ring starts at another rank for each part of the tensor, so where a token lies
        # would decide how its sum rounds.
        out.copy_(reduce(torch.add, self._collect_from_ranks(x)))

    def _gather_over_gloo(self, x: Tensor, out: Tensor) -> None:
        out.copy_(torch.cat(self._collect_from_ranks(x), dim=-1))

    def _collect_from_ranks(self, x: Tensor) -> list[Tensor]:
        """Returns every rank's `x`. Each sends to all the others, which takes a single trip."""
        own, group = x.contiguous().cpu(), self.device_group
        terms = [own if r == self.rank else torch.empty_like(own) for r in range(self.world_size)]
        others = [rank for rank in range(self.world_size) if rank != self.rank]
        transfers = [group.recv([terms[rank]], rank, 0) for rank in others]
        transfers += [group.send([own], rank, 0) for rank in others]
        for transfer in transfers:
            transfer.wait()
        return terms
