"""Tokenizes a reranker's query and document together, as sentence-transformers does.

The tokenizer's own truncation is not used. It builds every pair of the two texts' leftovers, which
takes time and memory in the product of their lengths.
"""

from dataclasses import dataclass
from typing import Any

from vllm_backend_plugin.patches.upstream_fixes.clipping import clip, encode, estimate_tokens


@dataclass(frozen=True)
class PairTokenizer:
    tokenizer: Any
    max_length: int
    add_special_tokens: bool
    spares_query: bool
    """Whether only the document is cut, as long as the query leaves it any room."""

    def __call__(self, query: str, document: str) -> dict[str, list[int]]:
        """Returns the `input_ids`, and the `token_type_ids` if the model takes them."""
        tokenizer, side = self.tokenizer, self.tokenizer.truncation_side
        first, second = (clip(tokenizer, each, self.max_length, side) for each in (query, document))
        # Outside a batch, an empty document would be taken for none, and lose its closing token.
        batch = tokenizer(
            [first],
            [second],
            add_special_tokens=self.add_special_tokens,
            return_special_tokens_mask=True,
            verbose=False,
        )
        is_added = batch["special_tokens_mask"][0]
        positions = [index for index, added in enumerate(is_added) if not added]
        dropped: set[int] = set()
        if len(is_added) > self.max_length:
            split, room = len(encode(tokenizer, first)), max(0, self.max_length - sum(is_added))
            parts = positions[:split], positions[split:]
            of_query = self._query_share(query, document, *map(len, parts), room=room)
            for part, kept in zip(parts, (of_query, room - of_query), strict=True):
                dropped.update((part[::-1] if side == "left" else part)[kept:])
        return {
            key: [each for index, each in enumerate(batch[key][0]) if index not in dropped]
            for key in batch.keys() & {"input_ids", "token_type_ids"}
        }

    def _query_share(self, query: str, document: str, first: int, second: int, *, room: int) -> int:
        """Counts the query's kept tokens. The longer text is cut first, and gets any odd token."""
        if first <= room // 2 or (self.spares_query and first < room):
            return first
        if second <= room // 2:
            return room - second
        lengths = [estimate_tokens(self.tokenizer, text) for text in (query, document)]
        return (room + (lengths[0] > lengths[1])) // 2
