"""The float embedding, and scaled addition."""

import torch
from torch import Tensor

from vllm_backend_ops.op import like_first, op


def _embedding_output(token_ids: Tensor, weight: Tensor) -> Tensor:
    return weight.new_empty(token_ids.shape[0], weight.shape[-1], dtype=torch.float32)


@op(outputs=_embedding_output)
def embedding(token_ids: Tensor, weight: Tensor) -> Tensor:
    """The rows of `weight` [vocabulary, width] that the int32 `token_ids` name, in float32."""
    return weight.index_select(0, token_ids).float()


@op(outputs=like_first)
def scaled_add(
    x: Tensor, scale: float, other: Tensor | None = None, other_scale: float = 1.0
) -> Tensor:
    """x * scale + other * other_scale."""
    scaled = x.float() * scale
    return (scaled if other is None else scaled + other.float() * other_scale).to(x.dtype)
