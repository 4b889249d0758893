"""Puts drafts into one of vLLM's `InputBatch`es, and checks them against what it has sampled."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def lay_out(batch: Any, drafts: Mapping[str, list[int]], states: Any) -> None:
    """Puts each request's drafts after its last token, and asks for logits after each."""
    tokens, ends = batch.input_ids.numpy(), batch.query_start_loc_np[1:]
    last_sampled, counts = states.last_sampled_tokens.numpy(), []
    for name, row, end in zip(batch.req_ids, batch.idx_mapping_np, ends, strict=True):
        counts.append(1 + len(own := drafts.get(name, [])))
        if own:
            tokens[end - counts[-1] : end] = last_sampled[row, 0], *own
    batch.cu_num_logits_np = starts = np.cumsum([0, *counts], dtype=np.int32)
    places = np.arange(starts[-1], dtype=np.int32) - starts[:-1].repeat(counts)
    batch.cu_num_logits, batch.expanded_local_pos = map(torch.from_numpy, (starts, places))
    batch.expanded_idx_mapping = torch.from_numpy(batch.idx_mapping_np.repeat(counts))
    batch.logits_indices = torch.from_numpy((ends - counts).repeat(counts) + places)


def accept(output: Any, batch: Any, sampler: Any) -> None:
    """Trims vLLM's `SamplerOutput` to each request's samples through the first that differs."""
    starts, drawn = batch.cu_num_logits_np, output.sampled_token_ids.numpy()[:, 0]
    given = batch.input_ids.numpy()[batch.logits_indices.numpy()]
    counts, follows = np.diff(starts), np.append(False, given[1:] == drawn[:-1])
    if logits := getattr(sampler, "sampled_logits", None):
        # Where constraints allow no token, a request stops short, and fails in its next step.
        alive = np.ravel(logits) > -np.inf
        follows &= alive & np.roll(alive, 1)
        sampler.sampled_logits = [logits[first] for first in starts[:-1]]
    follows[starts[:-1]] = False
    breaks = np.append(np.flatnonzero(~follows), len(drawn))
    kept = breaks[np.searchsorted(breaks, starts[:-1], side="right")] - starts[:-1]
    rows = np.minimum(starts[:-1, None] + np.arange(counts.max()), len(drawn) - 1)
    output.sampled_token_ids = torch.from_numpy(drawn[rows])
    output.num_sampled = output.num_sampled * torch.from_numpy(kept)
    output.num_rejected = torch.from_numpy(counts - kept)
    if output.num_nans is not None:
        output.num_nans = torch.from_numpy(np.add.reduceat(output.num_nans.numpy(), starts[:-1]))
