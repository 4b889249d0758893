"""Float32 rotary tables. The frequencies come from the model's own rotary module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, runtime_checkable

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import (
    MRotaryEmbedding,
    Phi3LongRoPEScaledRotaryEmbedding,
    RotaryEmbedding,
)

from vllm_backend_models.blocks.norm import Norm
from vllm_backend_models.family import NotExpressibleError


class AxisAngles:
    """For tokens that have several positions, each of which turns some of a head's pairs.

    Each step's angles are gathered into `cos_sin`, where a token's position is its row.
    """

    def __init__(self, table: Tensor, pairs_by_axis: Sequence[int], most_tokens: int) -> None:
        self._table, self._rows = table, torch.arange(most_tokens, device=table.device)
        self._axes = torch.repeat_interleave(torch.tensor(pairs_by_axis)).repeat(2).to(table.device)
        self.cos_sin = table.new_zeros(most_tokens, table.shape[1])

    def __call__(self, positions: Tensor) -> Tensor:
        """From [axes, tokens] to the tokens' rows."""
        tokens = positions.shape[1]
        torch.gather(self._table, 0, positions[self._axes].T, out=self.cos_sin[:tokens])
        return self._rows[:tokens]


@dataclass(frozen=True, slots=True)
class Rotary:
    """What happens to queries and keys before attention: `rotary_cache_write`'s settings."""

    cos_sin: Tensor
    interleaved: bool = False
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    norm_eps: float = 0.0
    norm_after_rotary: bool = False
    place_tokens: Callable[[Tensor], Tensor] | None = None
    """If set, each step's positions must go through it first."""

    def with_norms(self, query: Norm, key: Norm, after_rotary: bool) -> Self:
        weights = query.weight, key.weight
        if after_rotary:
            # The keys' weight then scales each term of a score, and so can move to the queries.
            # That leaves cached keys which suit every layer of a sharing group.
            weights = query.weight.float() * key.weight.float(), torch.ones_like(key.weight)
        return replace(
            self,
            query_norm=weights[0],
            key_norm=weights[1],
            norm_eps=key.eps,
            norm_after_rotary=after_rotary,
        )


@runtime_checkable
class OwnRotary(Protocol):
    """A definition's module, for a rotary that vLLM lacks."""

    def as_rotary(self, positions: int, most_tokens: int) -> Rotary: ...


def rotary_from_vllm(module: Any, positions: int, most_tokens: int) -> Rotary:
    if isinstance(module, OwnRotary):
        return module.as_rotary(positions, most_tokens)
    # The tables that these modules keep are rounded to the model's dtype.
    if isinstance(module, Phi3LongRoPEScaledRotaryEmbedding):
        long, short = (
            (module.long_factor, module.long_mscale),
            (module.short_factor, module.short_mscale),
        )
        factors = long if module.use_long_rope else short
        return Rotary(module._compute_cos_sin_cache(positions, *factors))
    sections = isinstance(module, MRotaryEmbedding) and not module.mrope_interleaved
    # Any other subclass with a forward of its own does more than look positions up in the table.
    if not (
        sections or getattr(type(module), "forward_native", None) is RotaryEmbedding.forward_native
    ):
        raise NotExpressibleError(f"{type(module).__name__} is more than a table of angles")
    table = module._compute_cos_sin_cache()[:positions].float().clone()
    if not sections:
        return Rotary(table, not module.is_neox_style)
    axes = AxisAngles(table, module.mrope_section, most_tokens)
    return Rotary(axes.cos_sin, not module.is_neox_style, place_tokens=axes)


def rotary_from_transformers(module: Any, positions: int, interleaved: bool) -> Rotary:
    if module.rope_type == "dynamic":
        raise NotExpressibleError("its dynamic rotary scaling changes with the batch")
    position_ids = torch.arange(positions, device=module.inv_freq.device)[None]
    # Each angle is there twice, once for each half of a head.
    halves = [each[0].chunk(2, dim=-1)[0] for each in module(position_ids.float(), position_ids)]
    return Rotary(torch.cat(halves, dim=-1), interleaved)
