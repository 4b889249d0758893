"""Float32 rotary tables. The frequencies come from the model's own rotary module."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.rotary_embedding import (
    DeepseekScalingRotaryEmbedding,
    MRotaryEmbedding,
    Phi3LongRoPEScaledRotaryEmbedding,
    RotaryEmbedding,
)

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.norm import Norm
from vllm_backend_models.roles import Binder, NotExpressibleError, child
from vllm_backend_ops import ops


class AxisAngles:
    """Rotary angles for tokens with a position on each of several axes, as in M-RoPE.

    Each step's angles are gathered into `cos_sin`, where a token's position is its row.
    """

    def __init__(
        self,
        table: Tensor,
        axes: Sequence[int],
        most_tokens: int,
        longer: Callable[[], Tensor] | None = None,
    ) -> None:
        """`axes` gives each pair's axis. `longer` builds a table for positions beyond `table`."""
        self._longer = longer
        self._table, self._rows = table, torch.arange(most_tokens, device=table.device)
        self._axes = torch.tensor(axes, device=table.device).repeat(2)
        self.cos_sin = table.new_zeros(most_tokens, table.shape[1])

    def __call__(self, batch: Batch) -> Batch:
        """Gathers the angles for [axes, tokens] positions, and replaces those with row indices."""
        tokens = batch.positions.shape[1]
        # A video's positions count its seconds, and so may outrun the context.
        last = batch.positions.max() if batch.last_position is None else batch.last_position
        if self._longer and last >= len(self._table):
            self._table = self._longer().to(self._table)
        torch.gather(self._table, 0, batch.positions[self._axes].T, out=self.cos_sin[:tokens])
        return replace(batch, positions=self._rows[:tokens])


class Rotary(NamedTuple):
    """A layer's rotary table and QK norms. These are the last arguments of `rotary_cache_write`."""

    cos_sin: Tensor
    interleaved: bool = False
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    norm_eps: float = 0.0
    norm_after_rotary: bool = False

    def with_norms(self, query: Norm, key: Norm, after_rotary: bool) -> "Rotary":
        weights = query.weight, key.weight
        if after_rotary:
            # The keys' weight then scales each term of a score, and so can move to the queries.
            # That leaves cached keys which suit every layer of a sharing group.
            weights = query.weight.float() * key.weight.float(), torch.ones_like(key.weight)
        return Rotary(self.cos_sin, self.interleaved, *weights, key.eps, after_rotary)

    def applied(self, query: Tensor, key: Tensor, positions: Tensor, size: int) -> list[Tensor]:
        """Returns the rotated queries and keys, whose heads have this `size`. Writes no cache."""
        no_cache: Any = None, None, query.new_empty(0, 1, 16, 2 * size), positions, positions
        as_queries: Any = (query, self), (key, self._replace(query_norm=self.key_norm))
        return [ops.rotary_cache_write(x, *no_cache, *own) for x, own in as_queries]


@runtime_checkable
class OwnRotary(Protocol):
    """A module that supplies a rotary which vLLM lacks."""

    def bind_rotary(self, binder: Binder) -> Rotary: ...


def bind_rotary(
    binder: Binder, layer: nn.Module, path: str | None, interleaved: bool, kind: str | None = None
) -> Rotary:
    """Builds a layer's `Rotary` from vLLM's module at `path`, or transformers' in the decoder."""
    if path is None:  # Every position gets an angle of 0.
        return Rotary(torch.tensor([1.0, 0.0]).float().expand(binder.max_positions, 2))
    if type(binder.decoder).__module__.startswith("transformers."):
        module = child(binder.decoder, "rotary_emb")
        return binder.shared(
            (module, kind), lambda: _from_transformers(module, binder, interleaved, kind)
        )
    module = child(layer, path)
    return binder.shared(module, lambda: _from_vllm(module, binder))


def _from_vllm(module: Any, binder: Binder) -> Rotary:
    if isinstance(module, OwnRotary):
        return module.bind_rotary(binder)
    # The tables that these modules keep are rounded to the model's dtype.
    if isinstance(module, Phi3LongRoPEScaledRotaryEmbedding):
        long = module.long_factor, module.long_mscale
        short = module.short_factor, module.short_mscale
        factors = long if module.use_long_rope else short
        return Rotary(module._compute_cos_sin_cache(binder.max_positions, *factors))
    sections = isinstance(module, MRotaryEmbedding)
    # Any other subclass with a forward of its own does more than look positions up in the table.
    looks_up = RotaryEmbedding.forward_native, DeepseekScalingRotaryEmbedding.forward_native
    if not (sections or getattr(type(module), "forward_native", None) in looks_up):
        raise NotExpressibleError(f"{type(module).__name__} is more than a table of angles")
    table = module._compute_cos_sin_cache()[: binder.max_positions].float().clone()
    if not sections:
        return Rotary(table, not module.is_neox_style)
    longer = module._compute_cos_sin_cache
    axes = AxisAngles(table, _mrope_axes(module), binder.max_step_tokens, longer)
    binder.before_step.append(axes)
    return Rotary(axes.cos_sin, not module.is_neox_style)


def _mrope_axes(module: Any) -> list[int]:
    counts = module.mrope_section
    if module.mrope_interleaved:  # The axes take turns, and the first has the pairs that are left.
        return [pair % 3 if pair < 3 * counts[pair % 3] else 0 for pair in range(sum(counts))]
    return [axis for axis, count in enumerate(counts) for _ in range(count)]


def _from_transformers(module: Any, binder: Binder, interleaved: bool, kind: str | None) -> Rotary:
    if (module.rope_type[kind] if kind else module.rope_type) == "dynamic":
        raise NotExpressibleError("its dynamic rotary scaling changes with the batch")
    position_ids = torch.arange(binder.max_positions, device=next(module.buffers()).device)[None]
    # Each angle is there twice, once for each half of a head.
    tables = module(position_ids.float(), position_ids, *filter(None, [kind]))
    halves = [each[0].chunk(2, dim=-1)[0] for each in tables]
    return Rotary(torch.cat(halves, dim=-1), interleaved)
