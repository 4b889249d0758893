"""Float32 rotary tables. The frequencies come from the model's own rotary module."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import (
    Phi3LongRoPEScaledRotaryEmbedding,
    RotaryEmbedding,
)

from vllm_backend_models.blocks.norm import Norm
from vllm_backend_models.family import NotExpressibleError


@dataclass(frozen=True, slots=True)
class Rotary:
    """What happens to queries and keys before attention: `rotary_cache_write`'s settings."""

    cos_sin: Tensor
    interleaved: bool = False
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    norm_eps: float = 0.0
    norm_after_rotary: bool = False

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


def rotary_from_vllm(module: Any, positions: int) -> Rotary:
    # The tables that these modules keep are rounded to the model's dtype.
    if isinstance(module, Phi3LongRoPEScaledRotaryEmbedding):
        long, short = (
            (module.long_factor, module.long_mscale),
            (module.short_factor, module.short_mscale),
        )
        factors = long if module.use_long_rope else short
        return Rotary(module._compute_cos_sin_cache(positions, *factors))
    # A subclass with a forward of its own does more than look positions up in the table.
    if getattr(type(module), "forward_native", None) is not RotaryEmbedding.forward_native:
        raise NotExpressibleError(f"{type(module).__name__} is more than a table of angles")
    table = module._compute_cos_sin_cache()
    return Rotary(table[:positions].float().clone(), interleaved=not module.is_neox_style)


def rotary_from_transformers(module: Any, positions: int, interleaved: bool) -> Rotary:
    if module.rope_type == "dynamic":
        raise NotExpressibleError("its dynamic rotary scaling changes with the batch")
    position_ids = torch.arange(positions, device=module.inv_freq.device)[None]
    # Each angle is there twice, once for each half of a head.
    halves = [each[0].chunk(2, dim=-1)[0] for each in module(position_ids.float(), position_ids)]
    return Rotary(torch.cat(halves, dim=-1), interleaved)
