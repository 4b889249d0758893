"""DeepSeek's multi-head latent attention (MLA). Only each token's latent and rotary key are cached.

Keys and values are never expanded. Their projections are applied to the queries and to the output
instead, in prefill too, so that a token's result does not depend on which step it was in.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.linear import Linear, column_linear, replicated_linear, row_linear
from vllm_backend_models.blocks.norm import Norm, norm
from vllm_backend_models.mixers.rotary import Rotary, bind_rotary
from vllm_backend_models.roles import Binder, NotExpressibleError, without_lora
from vllm_backend_ops import ops
from vllm_backend_ops.formats.floats import FloatWeight
from vllm_backend_ops.formats.int8 import AffineInt8Weight
from vllm_backend_ops.formats.weight import Int8Input


@dataclass(frozen=True)
class LatentAttention:
    path: str = "self_attn.mla_attn"

    def bind(self, binder: Binder, layer: nn.Module) -> "FusedLatentAttention":
        block: Any = binder.claim(layer, self.path)
        if not hasattr(block, "cache"):
            raise NotExpressibleError("its latent attention is not the plugin's")

        def role(name: str) -> nn.Module:
            return binder.claim(block, name)

        if block.q_a_layernorm is None:
            first = replicated_linear(role("kv_a_proj_with_mqa"))
            query = column_linear(role("q_proj"))
            query_norm = None
        else:
            first, query = column_linear(role("fused_qkv_a_proj")), column_linear(role("q_b_proj"))
            query_norm = norm(block.q_a_layernorm, query.weight.int8_input)
        to_latent, from_latent = block.expansions
        return FusedLatentAttention(
            first,
            query_norm,
            query,
            norm(block.kv_a_layernorm),
            bind_rotary(binder, block, block.rotary_emb and "rotary_emb", False),
            to_latent,
            from_latent,
            row_linear(role("o_proj")),
            block.cache,
        )


def expansions(module: nn.Module, heads: int, key_size: int) -> tuple[Tensor, Tensor]:
    """Splits `kv_b_proj` into the `to_latent` and `from_latent` of `FusedLatentAttention`."""
    base: Any = without_lora(module)
    linear = column_linear(base)
    if isinstance(linear.weight, FloatWeight):
        weight = base.weight
    else:  # A quantized linear shows its weight when it multiplies the identity.
        ones = torch.ones(base.input_size, dtype=torch.float32, device=base.qweight.device)
        if isinstance(own := linear.weight, AffineInt8Weight) and own.static_zero is not None:
            ones = 1 / own.smooth  # Only a whole step is not rounded.
        weight = (linear(ones.diag()).T / ones).to(base.params_dtype)
    keys, values = weight.unflatten(0, (heads, -1)).tensor_split([key_size], dim=1)
    return keys.contiguous(), values.mT.contiguous()


@dataclass(frozen=True, slots=True)
class FusedLatentAttention:
    first: Linear
    """Projects to the compressed query, if there is one, the latent and the rotary key."""
    query_norm: Norm | None
    query: Linear
    latent_norm: Callable[[Tensor], Any]
    rotary: Rotary
    to_latent: Tensor
    """The key expansion, which is applied to the queries: [heads, key size, latent size]."""
    from_latent: Tensor
    """The value expansion, which is applied to the output: [heads, latent size, value size]."""
    output: Linear
    layer: Any

    @property
    def int8_input(self) -> Int8Input | None:
        return self.first.weight.int8_input if self.query_norm else None

    def __call__(
        self,
        batch: Batch,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
        query_scales: Tensor | None = None,
    ) -> Tensor:
        (heads, key_size, latent_size), layer = self.to_latent.shape, self.layer
        tokens, rotary_size = len(hidden_states), layer.head_size - latent_size
        first = self.first(hidden_states, smooth_quant_scale)
        compressed, latent, key = first.tensor_split([-layer.head_size, -rotary_size], dim=1)
        normed = self.query_norm(compressed) if self.query_norm else hidden_states
        query = self.query(*normed) if isinstance(normed, tuple) else self.query(normed)
        if query_scales is not None:
            query = ops.gate(query[:, None], query_scales, "none")
        q_nope, q_pe = query.view(tokens, heads, -1).tensor_split([key_size], dim=2)
        q_rotated, key = self.rotary.applied(q_pe, key, batch.positions, rotary_size)

        pages, cache = batch.pages[layer.layer_name], layer.kv_cache
        self._write(batch, latent, key)
        absorbed = ops.grouped_linear(ops.join_heads(q_nope), self.to_latent)
        query = ops.join_heads(*(each.view(tokens, heads, -1) for each in (absorbed, q_rotated)))
        sequences = pages.block_table_tensor, pages.query_start_loc, pages.seq_lens
        attended = ops.latent_attention(query, cache, latent_size, *sequences, layer.impl.scale)
        return self.output(ops.grouped_linear(attended, self.from_latent), None, residual)

    def write_cache(self, batch: Batch, hidden_states: Tensor, scale: Tensor | None) -> None:
        size = self.layer.head_size
        rotary_size = size - self.to_latent.shape[2]
        _, latent, key = self.first(hidden_states, scale).tensor_split([-size, -rotary_size], dim=1)
        self._write(batch, latent, self.rotary.applied(key, key, batch.positions, rotary_size)[1])

    def _write(self, batch: Batch, latent: Tensor, rotated_key: Tensor) -> None:
        row = ops.join_heads(self.latent_norm(latent)[:, None], rotated_key[:, None])
        slots = batch.pages[self.layer.layer_name].slot_mapping
        ops.latent_cache_write(row, self.layer.kv_cache, slots)
