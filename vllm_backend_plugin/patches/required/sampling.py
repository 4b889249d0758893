"""Puts vLLM's CPU sampler on our ops."""

from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops import ops
from vllm_backend_ops.op import Op
from vllm_backend_ops.registry import active_device
from vllm_backend_plugin import compat
from vllm_backend_plugin.patching import Method, PatchSet

SAMPLING_PATCHES = PatchSet(
    "vLLM's CPU sampler sorts the vocabulary, and calls torch.compile, Triton, and kernels that "
    "its ordinary wheel lacks.",
    "worker",
)
_replaces = SAMPLING_PATCHES.replaces


def _on_device(op: Op[Any, Any], logits: Tensor, *others: Tensor | None) -> Any:
    """Runs an op on the host's logits. A device draws them itself, as it does within a step."""
    if (device := active_device()).type == "cpu":
        return op(logits, *others)
    own = logits.to(device)
    result = op(own, *(each if each is None else each.to(device) for each in others))
    return logits.copy_(own) if op.mutates else result.cpu()


@_replaces("vllm._cpu_ops.gumbel_sample_cpu")
def _sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    temperatures = temperature[expanded_idx_mapping]
    if not apply_temperature:  # it is in the logits already, and only tells greedy from random
        temperatures = temperatures.sign()
    return _on_device(ops.sample, logits, temperatures, seeds[expanded_idx_mapping], positions)


@_replaces("vllm.v1.worker.cpu.sampler.apply_top_k_top_p")
@compat.as_apply_top_k_top_p
def _top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    if k is not None or p is not None:
        _on_device(ops.filter_logits, logits, k, p)
    return logits


@_replaces("vllm.v1.worker.cpu.sampler._apply_min_p")
def _min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p_values: Tensor) -> None:
    _on_device(ops.filter_logits, logits, None, None, min_p_values[expanded_idx_mapping])


def _clamp_to_vocabulary(token_ids: Tensor, logits: Tensor) -> Tensor:
    """Clamps input-only token ids, since vLLM scores a whole step if any request asks."""
    return token_ids.long().clamp(max=logits.shape[1] - 1).contiguous()


@_replaces("vllm.v1.worker.cpu.logprob.compute_token_logprobs")
def _logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return _on_device(ops.token_logprobs, logits, _clamp_to_vocabulary(token_ids, logits))


@_replaces("vllm.v1.worker.cpu.logprob._compute_token_ranks")
def _ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
    return _on_device(ops.token_ranks, logits, _clamp_to_vocabulary(token_ids, logits))


@_replaces("vllm._cpu_ops.apply_logit_bias_cpu")
def _apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens`."""
    for scores, row, position in zip(logits, expanded_idx_mapping.tolist(), positions, strict=True):
        if len(allowed := allowed_token_ids[row, : num_allowed_token_ids[row]]):
            kept = scores[allowed]
            scores.fill_(-torch.inf)[allowed] = kept

        biased = slice(0, num_logit_bias[row])
        scores[logit_bias_token_ids[row, biased]] += logit_bias[row, biased]

        if position + 1 < min_lens[row]:
            stops = stop_token_ids[row, : num_stop_token_ids[row]]
            kept = scores[stops]
            scores[stops] = -torch.inf
            # A grammar that allows nothing but stopping wins over min_tokens.
            if restore_when_all_masked[row] and scores.max() == -torch.inf:
                scores[stops] = kept


RULE_PATCHES = PatchSet("vLLM's CPU sampler has no hook for a family's own rules.", "worker")


@RULE_PATCHES.wraps("vllm.v1.worker.cpu.sampler.CPUSampler.__call__")
def _suppress_at_start(original: Method, self: Any, logits: Tensor, input_batch: Any) -> Any:
    """Applies the rules for a first token. As a logits processor, they would bar all graphs."""
    if rules := getattr(self, "family_rules", None):
        rules.suppress_at_start(logits, input_batch)
    return original(self, logits, input_batch)
