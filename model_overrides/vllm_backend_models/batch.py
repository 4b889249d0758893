"""What attention and the recurrent blocks know of a step's requests."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata


@dataclass(slots=True)
class Batch:
    """Under vLLM's names, since its cross-attention reads and sets them."""

    slot_mapping: Tensor
    block_table_tensor: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor
    replayable: bool
    """Prefills come in too many shapes, and their kernels far outlast the Python between them."""
    prefix_lens: Tensor | None = None

    @classmethod
    def of(cls, common: CommonAttentionMetadata) -> Self:
        return cls(
            common.slot_mapping,
            common.block_table_tensor,
            common.query_start_loc,
            common.seq_lens,
            replayable=common.max_query_len <= 1,
        )
