"""What the decoder knows of one step's requests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.sequence import IntermediateTensors
from vllm.v1.attention.backend import AttentionMetadataBuilder

from vllm_backend_models.rollback import DeferredUpdates, Scan


@dataclass
class Pages:
    """The attention metadata for one KV cache. It is mutable, since some vLLM layers set it."""

    slot_mapping: Tensor
    block_table_tensor: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor
    max_query_len: int
    mm_prefix_range_tensor: Tensor | None = None
    """The lookaheads for `span_attention`. vLLM 0.35's Gemma4 clears them by this name."""


_COMMON_FIELDS = Pages.__match_args__[:-1]


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's inputs. The base functions pass it to each mixer in place of the positions."""

    token_ids: Tensor | None
    positions: Tensor
    received: IntermediateTensors | None
    """What the previous pipeline stage has sent."""
    embeddings: Tensor | None
    pages: Mapping[str, Pages]
    """The attention metadata, by the name of each layer that has a cache."""
    encoder_outputs: Sequence[Tensor] = ()
    layer_inputs: Sequence[Tensor] = ()
    """Extra inputs for each layer's `ending`, such as per-layer embeddings."""
    prompt_lens: Tensor | None = None
    """Each request's prompt length, if the family takes its prompts whole."""
    prefix_lens: Tensor | None = None
    """The length of each request's prefix with bidirectional attention."""
    last_position: int | None = None
    """The largest of the positions, where asking for it would wait for a device."""
    image_rows: Any = None
    replayable: bool = True
    """False if the step's kernels depend on more than its sizes, so that no graph can hold them."""
    deferred: DeferredUpdates | None = None
    """Set if the step has drafts, which must reach no recurrent state until they are verified."""

    def scan(self, scan: Scan, layer: str, state: Tensor, *inputs: Tensor) -> Tensor:
        """Runs an op that carries the named layer's `state` through the step's tokens."""
        pages = self.pages[layer]
        sequences = pages.slot_mapping, pages.query_start_loc, pages.seq_lens
        if self.deferred:
            return self.deferred.run(scan, state, sequences, *inputs)
        return scan(state, sequences, *inputs)


class PagesBuilder(AttentionMetadataBuilder):
    """Passes on the metadata that vLLM prepares for every backend, which is all that ours need."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # vLLM declares its own abstract.
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Pages:
        pages = Pages(*(getattr(common_attn_metadata, name) for name in _COMMON_FIELDS))
        spans = common_attn_metadata.mm_req_doc_ranges
        if spans and pages.max_query_len > 1 and self._uses_mm_prefix():
            pages.mm_prefix_range_tensor = _lookaheads(pages, spans)
        return pages

    def _uses_mm_prefix(self) -> bool:
        """Tells whether these layers attend both ways in an image. Gemma4's global ones do not."""
        layers = self.vllm_config.compilation_config.static_forward_context
        return getattr(layers[self.layer_names[0]], "use_mm_prefix", False)


def _lookaheads(pages: Pages, spans: Mapping[int, list[tuple[int, int]]]) -> Tensor | None:
    """Counts the later tokens that each token sees: the rest of its image, which is never cut."""
    starts, lengths = pages.query_start_loc.tolist(), pages.seq_lens.tolist()
    lookaheads = torch.zeros(starts[-1], dtype=torch.int32)
    for request, own in spans.items():
        begin, end = starts[request : request + 2]
        for first, last in ((each + end - lengths[request] for each in span) for span in own):
            first, last = max(first, begin), min(last, end - 1)
            if first < last:
                lookaheads[first:last] = torch.arange(last - first, 0, -1)
    return lookaheads if lookaheads.any() else None
