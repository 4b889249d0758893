from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context

from vllm_backend_models.blocks.linear import Linear, column_linear, row_linear
from vllm_backend_models.recurrent_state import RecurrentState
from vllm_backend_ops import ops


@dataclass(frozen=True, slots=True)
class Recurrence:
    """Griffin's recurrent block. It is called as attention is."""

    input: Linear
    """Gives what is convolved and scanned, and then the output's gate."""
    conv_weight: Tensor
    conv_bias: Tensor
    gates_weight: Tensor
    """Each block gives its input gates, and then its recurrent gates."""
    gates_bias: Tensor
    decay_rates: Tensor
    state: RecurrentState
    output: Linear

    def __call__(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
    ) -> Tensor:
        batch = get_forward_context().attn_metadata[self.state.prefix]
        sequences = batch.slot_mapping, batch.query_start_loc, batch.seq_lens
        recent_inputs, scanned = self.state.kv_cache
        x, output_gate = self.input(hidden_states, smooth_quant_scale).chunk(2, dim=1)
        x = ops.causal_conv(x, self.conv_weight, self.conv_bias, recent_inputs, *sequences)
        gates = ops.grouped_linear(x, self.gates_weight, self.gates_bias)
        input_gate, recurrent_gate = gates.view(len(x), len(self.gates_weight), 2, -1).unbind(2)
        y = ops.rg_lru(
            x,
            input_gate,
            recurrent_gate,
            self.decay_rates,
            scanned,
            *sequences,
            None,
            None,
            output_gate,
        )
        return self.output(y, None, residual)


def recurrence(block: Any) -> Recurrence:
    """`block` has the names of RecurrentGemma's checkpoints, with linear_x and linear_y fused."""
    lru = block.rg_lru
    return Recurrence(
        column_linear(block.linear_xy),
        block.conv_1d.weight[:, 0].T.contiguous(),
        block.conv_1d.bias,
        _fused(lru.input_gate_weight, lru.recurrent_gate_weight),
        _fused(lru.input_gate_bias, lru.recurrent_gate_bias),
        8 * functional.softplus(lru.recurrent_param.float()),
        block.state,
        row_linear(block.linear_out),
    )


def _fused(first: Tensor, second: Tensor) -> Tensor:
    """Side by side, in one tensor of which they become views."""
    fused = torch.cat([first, second], dim=-1)
    first.data, second.data = fused.chunk(2, dim=-1)
    return fused
