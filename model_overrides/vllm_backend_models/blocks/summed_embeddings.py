"""Embeddings that are a sum of those of the token, its type and its position, as BERT's are."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.embedding import embedding
from vllm_backend_models.blocks.norm import NoNorm, norm
from vllm_backend_models.roles import Binder, child
from vllm_backend_ops import ops


@dataclass(frozen=True)
class SummedEmbeddings:
    path: str = "embeddings"
    # The other strings are paths from that one.
    tokens: str = "word_embeddings"
    types: str | None = "token_type_embeddings"
    positions: str | None = "position_embeddings"
    norm: str | None = "LayerNorm"
    after_padding: bool = False
    """Whether positions start after the padding token's id, as in RoBERTa."""

    def bind(self, binder: Binder, decoder: nn.Module) -> Callable[[Batch], Batch]:
        # vLLM hands a token's type to its BERTs in this bit of the token's id.
        from vllm.model_executor.models.bert import TOKEN_TYPE_SHIFT

        block: Any = child(decoder, self.path)

        def table(path: str | None) -> Any:
            return path and embedding(binder.claim(block, path), 1, binder.rows)

        tokens, types, positions = map(table, (self.tokens, self.types, self.positions))
        normed: Any = norm(binder.claim(block, self.norm)) if self.norm else NoNorm()
        # A graph finds the embeddings of every step in one place.
        width: Any = binder.claim(block, self.tokens).embedding_dim
        kept = binder.rows.new_empty(len(binder.rows), width, dtype=torch.float32)
        first_position = block.padding_idx + 1 if self.after_padding else 0

        def embed(batch: Batch) -> Batch:
            ids: Any = batch.token_ids
            total = tokens(ids & (1 << TOKEN_TYPE_SHIFT) - 1)
            if types:
                total = ops.scaled_add(total, 1, types(ids >> TOKEN_TYPE_SHIFT))
            if positions:
                total = ops.scaled_add(total, 1, positions(batch.positions + first_position))
            return replace(batch, embeddings=kept[: len(ids)].copy_(normed(total)))

        return embed
