"""Mamba2's mixer: a short convolution, a selective scan and a gated norm."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.linear import Linear, column_linear, row_linear
from vllm_backend_models.mixers.convolution import Convolution
from vllm_backend_models.mixers.state import claim_stateful, matrices
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_models.rollback import Sequences
from vllm_backend_ops import ops
from vllm_backend_ops.formats.weight import Int8Input


@dataclass(frozen=True)
class Mamba2:
    path: str = "mamba"

    def bind(self, binder: Binder, layer: nn.Module) -> "FusedMamba2":
        block = claim_stateful(binder, layer, self.path)
        if block.activation not in ("silu", "swish"):
            raise NotExpressibleError(f"its convolution ends in {block.activation}")
        return FusedMamba2(
            column_linear(binder.claim(block, "in_proj")),
            block.n_groups // block.tp_size,
            Convolution.of(binder.claim(block, "conv1d")),
            block.dt_bias.float(),
            -block.A,
            block.D.float(),
            row_linear(binder.claim(block, "out_proj")),
            block,
        )


@dataclass(frozen=True, slots=True)
class FusedMamba2:
    input: Linear
    """Projects to the output gates, the convolution's input and the time steps."""
    groups: int
    convolution: Convolution
    step_bias: Tensor
    decay_rates: Tensor
    skip: Tensor
    output: Linear
    block: Any

    @property
    def int8_input(self) -> Int8Input | None:
        return self.input.weight.int8_input

    def __call__(
        self,
        batch: Batch,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
    ) -> Tensor:
        return self.after_input(batch, self.input(hidden_states, smooth_quant_scale), residual)

    def after_input(self, batch: Batch, projected: Tensor, residual: Tensor | None) -> Tensor:
        block, heads = self.block, len(self.skip)
        width, keys = heads * block.head_dim, self.groups * block.ssm_state_size
        gates, x, steps = projected.split_with_sizes((width, width + 2 * keys, heads), dim=1)
        x = ops.activation(self.convolution(batch, block, x), "silu")
        parts = *x.split_with_sizes((width, keys, keys), dim=1), steps
        state = matrices(block.kv_cache[1])
        y = batch.scan(self._scan, block.prefix, state, *map(self._by_group, parts))
        return self.output(self._gated_norm(y, gates), None, residual)

    def _scan(self, state: Tensor, sequences: Sequences, *inputs: Tensor) -> Tensor:
        value, key, query, steps = inputs
        rest: Any = self.step_bias, self.decay_rates, state, *sequences, self.skip
        return ops.selective_scan(query, key, value, steps, *rest)

    def _gated_norm(self, y: Tensor, gates: Tensor) -> Tensor:
        norm = self.block.norm
        if norm.n_groups % norm.tp_size:  # A group that lies on several ranks needs their sum.
            return norm.forward_native(y, gates)
        y = ops.gate(y[:, None], gates[:, None], "silu")
        if not norm.use_rms_norm:
            return y
        weight = norm.weight.view(self.groups, -1)
        return ops.head_norm(self._by_group(y), weight, norm.variance_epsilon)

    def _by_group(self, x: Tensor) -> Tensor:
        return x.view(len(x), self.groups, -1)
