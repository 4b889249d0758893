"""The gated delta net of Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.linear import Linear, column_linear, row_linear
from vllm_backend_models.mixers.convolution import Convolution
from vllm_backend_models.mixers.state import claim_stateful, matrices
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_models.rollback import Sequences
from vllm_backend_ops import ops


@dataclass(frozen=True)
class DeltaNet:
    path: str = "linear_attn"

    def bind(self, binder: Binder, layer: nn.Module) -> "FusedDeltaNet":
        block = claim_stateful(binder, layer, self.path)
        if block.activation not in ("silu", "swish"):
            raise NotExpressibleError(f"its convolution ends in {block.activation}")
        key_heads = block.num_k_heads // block.tp_size
        group = block.num_v_heads // block.num_k_heads
        sections = key_heads if block.gqa_interleaved_layout else 1
        sizes = block.head_k_dim, block.head_k_dim, group * block.head_v_dim
        widths = tuple(key_heads * size // sections for size in sizes)
        # The convolution's own channels are all queries, then all keys, and then all values.
        channels = torch.arange(sections * sum(widths)).split([sections * each for each in widths])
        order = torch.cat([each.view(sections, -1) for each in channels], dim=1).flatten()
        return FusedDeltaNet(
            column_linear(binder.claim(block, "in_proj_qkvz")),
            column_linear(binder.claim(block, "in_proj_ba")),
            key_heads,
            sections,
            widths,
            Convolution.of(binder.claim(block, "conv1d"), order),
            block.dt_bias.float(),
            block.A_log.float().exp(),
            block.norm.weight.expand(key_heads * group, -1),
            row_linear(binder.claim(block, "out_proj")),
            block,
        )


@dataclass(frozen=True, slots=True)
class FusedDeltaNet:
    input: Linear
    """Projects to each section's queries, keys, values and output gates."""
    beta_and_decay: Linear
    """Projects to each section's write gates (beta) and time steps."""
    key_heads: int
    sections: int
    """The projections' number of sections: one per key head in Qwen3-Next, and one in Qwen3.5."""
    widths: tuple[int, ...]
    """The widths of one section's queries, keys and values."""
    convolution: Convolution
    step_bias: Tensor
    decay_rates: Tensor
    norm_weight: Tensor
    output: Linear
    block: Any
    int8_input: None = None  # Two linears take the input, each in its own way.

    def __call__(
        self,
        batch: Batch,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
    ) -> Tensor:
        block, tokens = self.block, len(hidden_states)
        x, gates = self._split_sections(self.input(hidden_states), sum(self.widths), self.widths[2])
        x = x[:, 0] if self.sections == 1 else ops.join_heads(x)
        x = ops.activation(self.convolution(batch, block, x), "silu")
        count = len(self.step_bias) // self.sections
        parts = (
            *self._split_sections(x, *self.widths),
            *self._split_sections(self.beta_and_decay(hidden_states), count, count),
        )
        by_head = (each.view(tokens, self.key_heads, -1) for each in parts)
        y = batch.scan(self._scan, block.prefix, matrices(block.kv_cache[1]), *by_head)
        y = ops.head_norm(y.view(tokens, *self.norm_weight.shape), self.norm_weight, block.norm.eps)
        return self.output(ops.gate(y.view_as(gates), gates, block.norm.activation), None, residual)

    def _scan(self, state: Tensor, sequences: Sequences, *inputs: Tensor) -> Tensor:
        query, key, value, writes, steps = inputs
        rest: Any = self.step_bias, self.decay_rates, state, *sequences
        rest += writes, self.block.beta_scale
        return ops.gated_delta_rule(query, key, value, steps, *rest)

    def _split_sections(self, x: Tensor, *widths: int) -> tuple[Tensor, ...]:
        return x.view(len(x), self.sections, -1).split_with_sizes(widths, dim=2)
