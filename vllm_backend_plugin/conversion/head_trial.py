"""Measures what 4 bits would cost a head, and the embedding that shares its table."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm import LLM
from vllm.logger import init_logger
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_backend_ops import ops
from vllm_backend_ops.formats.int4 import Int4Weight
from vllm_backend_ops.formats.weight import Weight
from vllm_backend_plugin.conversion import samples
from vllm_backend_plugin.conversion.evaluation.scoring import model_of
from vllm_backend_plugin.conversion.observation import observe_inputs
from vllm_backend_plugin.conversion.transform import InputTransform

logger = init_logger(f"vllm.{__name__}")

_MOST_KL = 0.01
"""The KL that a 4-bit head may add: the most that a whole model usually loses in int8."""
_LEAST_POSITIONS, _LIKELY_TOKENS, _ROWS_AT_A_TIME = 256, 32, 32


def passes(llm: LLM, heads: Mapping[str, Any], transforms: Mapping[str, InputTransform]) -> bool:
    """Tells whether the head may have 4 bits. One that must keep 8, or never ran, has no inputs."""
    if len(heads) != 1 or not transforms[name := next(iter(heads))].inputs:
        return False
    windows = samples.held_out_windows(llm.model_config)
    if sum(map(len, windows)) < _LEAST_POSITIONS:  # as in our short speech
        return False
    kl = _added_kl(llm, windows, heads[name], transforms[name])
    logger.info("In 4 bits, the head would add a KL of %.4f; the most allowed is %s.", kl, _MOST_KL)
    return kl <= _MOST_KL


def _added_kl(llm: LLM, windows: list[list[int]], head: Any, transform: InputTransform) -> float:
    """Estimates the KL that 4 bits add. Only the rows of seen and likely tokens are rounded."""

    def head_inputs() -> tuple[Tensor, ...]:
        seen: list[Tensor] = []
        observe_inputs(llm, {"head": head}, windows, "Trying the head", lambda _, x: seen.append(x))
        return torch.cat(seen).float().split(_ROWS_AT_A_TIME)

    table = head.weight.data[: head.org_vocab_size]
    log_probabilities = _log_probabilities(model_of(llm))
    exact = inexact = head_inputs()
    if not isinstance(head, ParallelLMHead):
        used = torch.tensor([token for window in windows for token in window]).unique()
        with _rounded_rows(table, used, transform):
            inexact = head_inputs()

    tops = (log_probabilities(ops.linear(x, table)).topk(_LIKELY_TOKENS).indices for x in exact)
    likely = torch.cat([*tops]).unique()
    rounded, kls = _in_4_bits(table[likely], transform), []
    for x, y in zip(exact, inexact, strict=True):
        expected = log_probabilities(ops.linear(x, table))
        products = ops.linear(y, table).index_copy_(1, likely, rounded.linear(y, None, None, None))
        kls.append((expected.exp() * (expected - log_probabilities(products))).sum(dim=1))
    return float(torch.cat(kls).mean())


def _log_probabilities(model: Any) -> Callable[[Tensor], Tensor]:
    """Returns a function from the head's raw outputs to log-probabilities."""
    processor = next((x for x in model.modules() if isinstance(x, LogitsProcessor)), None)
    cap, scale = (processor.soft_cap, processor.scale) if processor else (None, 1)
    bias = next((x.bias for x in model.modules() if isinstance(x, ParallelLMHead)), None)

    def finish(products: Tensor) -> Tensor:
        logits = products if bias is None else products + bias[: products.shape[1]]
        return ((logits / cap).tanh() * cap if cap else logits).mul(scale).log_softmax(dim=1)

    return finish


@contextmanager
def _rounded_rows(table: Tensor, ids: Tensor, transform: InputTransform) -> Iterator[None]:
    before = table[ids]
    table[ids] = _in_4_bits(before, transform).rows(torch.arange(len(ids)).int(), table.dtype)
    try:
        yield
    finally:
        table[ids] = before


def _in_4_bits(rows: Tensor, transform: InputTransform) -> Weight:
    stored = transform.quantize(rows)
    loaded = {
        name: each.to(Int4Weight.stored[name].dtype).flatten() for name, each in stored.items()
    }
    packed = Int4Weight.pack(stored["qweight"])
    return Int4Weight.load(loaded | {"qweight": packed}, range(rows.shape[1]))
