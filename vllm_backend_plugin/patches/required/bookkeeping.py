"""The small steps with which vLLM's CPU runner lays out a batch and records its results.

`idx_mapping` gives each request of the batch its row in the runner's tables. Drafts are laid out
afterwards, by engine/speculation.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vllm_backend_plugin.patching import PatchSet

BOOKKEEPING_PATCHES = PatchSet(
    "vLLM's CPU runner calls kernels that its ordinary wheel lacks.", "worker"
)
_replaces = BOOKKEEPING_PATCHES.replaces


def _requests(idx_mapping: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's row, and where its tokens begin and end in the batch."""
    starts = query_start_loc.tolist()
    return zip(idx_mapping.tolist(), starts, starts[1:], strict=False)


@_replaces("vllm._cpu_ops.prepare_prefill_inputs_cpu")
def _copy_prompt_tokens(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,  # read only by vLLM's own drafters
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    batch, tokens = input_ids.numpy(), all_token_ids.numpy()
    computed, prefill = num_computed_tokens.numpy(), prefill_len.numpy()
    for row, begin, end in _requests(idx_mapping, query_start_loc):
        if computed[row] < prefill[row]:
            batch[begin:end] = tokens[row, computed[row] : computed[row] + end - begin]


@_replaces("vllm._cpu_ops.prepare_pos_seq_lens_cpu")
def _prepare_positions(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    starts, computed = query_start_loc.numpy(), num_computed_tokens.numpy()[idx_mapping.numpy()]
    counts, total = starts[1:] - starts[:-1], starts[-1]
    seq_lens.numpy()[: len(counts)] = computed + counts
    pos.numpy()[:total] = (computed - starts[:-1]).repeat(counts) + np.arange(total)


@_replaces("vllm._cpu_ops.prepare_mrope_positions_cpu")
def _prepare_mrope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    batch, computed = positions.numpy(), num_computed_tokens.numpy()
    prefills = prefill_positions.numpy().reshape(len(prefill_delta), len(batch), -1)
    for row, begin, end in _requests(idx_mapping, query_start_loc):
        tokens = computed[row] + np.arange(end - begin)
        in_prefill = computed[row] < prefill_lens.numpy()[row]
        later = tokens + prefill_delta.numpy()[row]
        batch[:, begin:end] = prefills[row][:, tokens] if in_prefill else later


@_replaces("vllm._cpu_ops.combine_sampled_and_draft_tokens_cpu")
def _copy_sampled_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    """Returns where each request's last token is in the batch."""
    rows, last = idx_mapping.numpy(), query_start_loc.numpy()[1:].astype(np.int64) - 1
    decoding = seq_lens.numpy() > prefill_len.numpy()[rows]
    input_ids.numpy()[last[decoding]] = last_sampled_tokens.numpy()[rows[decoding], 0]
    return torch.from_numpy(last)


@_replaces("vllm._cpu_ops.gather_block_table_cpu")
def _gather_block_table(
    block_table: Tensor,
    output: Tensor,
    idx_mapping: Tensor,
    num_blocks: Tensor,
    num_reqs_padded: int,
) -> None:
    table, gathered, counts = block_table.numpy(), output.numpy(), num_blocks.numpy()
    for index, row in enumerate(idx_mapping.tolist()):
        gathered[index, : counts[row]] = table[row, : counts[row]]


@_replaces("vllm._cpu_ops.compute_slot_mapping_cpu")
def _compute_slot_mapping(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    starts, slots = query_start_loc.numpy(), slot_mapping.numpy()
    total = starts[-1] if mapping_enabled else 0
    slots[total:] = pad_slot_id
    if mapping_enabled:
        rows = idx_mapping.numpy().repeat(starts[1:] - starts[:-1])
        blocks, offsets = np.divmod(positions.numpy()[:total], block_size)
        slots[:total] = block_table.numpy()[rows, blocks].astype(np.int64) * block_size + offsets


@_replaces("vllm._cpu_ops.get_prompt_logprobs_token_ids_cpu")
def _next_prompt_tokens(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for row, begin, end in _requests(idx_mapping, query_start_loc):
        # One short for a prompt of the greatest length; vLLM drops that entry anyway.
        tokens = all_token_ids[row, int(num_computed_tokens[row]) + 1 :][: end - begin]
        following[begin : begin + len(tokens)] = tokens
    return following


@_replaces("vllm._cpu_ops.post_update_cpu")
def _record_step(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    rows, lengths, history = idx_mapping.numpy(), total_len.numpy(), all_token_ids.numpy()
    live = rows >= 0
    if query_start_loc is not None:
        computed = np.diff(query_start_loc.numpy()) - num_rejected.numpy()
        num_computed_tokens.numpy()[rows[live]] += computed[live]

    for index, column in enumerate(sampled_tokens.numpy().T):
        sampled = live & (num_sampled.numpy() > index)
        own, tokens = rows[sampled], column[sampled]
        last_sampled_tokens.numpy()[own, 0] = tokens
        fits = lengths[own] < history.shape[1]
        history[own[fits], lengths[own[fits]]] = tokens[fits]
        lengths[own] += 1
