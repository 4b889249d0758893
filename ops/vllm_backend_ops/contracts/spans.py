"""Attention that is bidirectional within spans of tokens, such as Gemma3's images."""

import torch
from torch import Tensor

from vllm_backend_ops.contracts.int8_cache import cache_ops
from vllm_backend_ops.op import like_first, op


@op(outputs=like_first)
def span_attention(
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    lookaheads: Tensor,
    scale: float,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """`paged_attention` in which token t also sees the next `lookaheads[t]` tokens.

    The cache is float or int8, and `lookaheads` is int32. No token may see past its sequence's end,
    or further than the next token does.
    """
    attend = cache_ops(kv_cache).attend.reference
    output, one = torch.empty_like(query), query_starts.new_tensor([0, 1])
    for sequence, end in enumerate(query_starts[1:].tolist()):
        for token in range(int(query_starts[sequence]), end):
            # Attend from the last visible position, with the window widened to match.
            ahead, row = int(lookaheads[token]), slice(token, token + 1)
            length = seq_lens[sequence, None] - (end - 1 - token) + ahead
            scoring = scale, window and window + ahead, soft_cap, sinks
            table = block_table[sequence, None]
            output[row] = attend(query[row], kv_cache, table, one, length, *scoring)
    return output
