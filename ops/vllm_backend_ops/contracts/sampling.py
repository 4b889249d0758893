"""Sampling ops on float32 [rows, vocabulary] logits. Other arguments have an entry per row."""

import torch
from torch import Tensor

from vllm_backend_ops.op import nothing, op


@op(outputs=nothing, mutates=("logits",))
def apply_temperature(logits: Tensor, temperatures: Tensor) -> None:
    """Divides each row by its temperature, unless that is 0."""
    logits /= temperatures.where(temperatures != 0, 1)[:, None]


@op(outputs=nothing, mutates=("logits",))
def filter_logits(
    logits: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
) -> None:
    """Applies `min_p`, then the int32 `top_k`, then `top_p`, by setting logits to -inf.

    Tokens tied with the last one kept are kept too. A `top_k` of 0 keeps all.
    """

    def keep_from(floor: Tensor) -> None:
        logits.masked_fill_(logits < floor, -torch.inf)

    vocabulary = logits.shape[1]
    if min_p is not None:
        keep_from(logits.amax(dim=-1, keepdim=True) + min_p[:, None].log())
    if top_k is not None:
        kept = torch.where(top_k > 0, top_k.clamp(max=vocabulary), vocabulary)
        keep_from(logits.sort(descending=True).values.gather(1, kept[:, None].long() - 1))
    if top_p is not None:
        ranked = logits.sort(descending=True).values
        short = ranked.double().softmax(dim=-1).cumsum(dim=-1) < top_p[:, None]
        floor = ranked.gather(1, short.sum(dim=-1, keepdim=True).clamp(max=vocabulary - 1))
        keep_from(torch.where(top_p[:, None] < 1, floor, -torch.inf))


def _splitmix64(state: int) -> int:
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def _one_for_each_row(logits: Tensor, *_: Tensor) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


@op(outputs=_one_for_each_row)
def sample(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Draws a token from softmax(logits / temperature); at 0, takes the first most likely one.

    The draw is a function of the row's int64 seed and position alone: it is the token at which
    the cumulative probability passes splitmix64(splitmix64(seed) + position) / 2⁶⁴.
    """
    tokens = logits.argmax(dim=-1)
    for row, temperature in enumerate(temperatures.tolist()):
        if temperature > 0:
            bits = _splitmix64(_splitmix64(int(seeds[row])) + int(positions[row]))
            cumulative = (logits[row].double() / temperature).softmax(dim=-1).cumsum(dim=-1)
            tokens[row] = (cumulative <= (bits >> 11) / 2**53 * cumulative[-1]).sum()
    return tokens


@op(outputs=lambda logits, token_ids: logits.new_empty(token_ids.shape))
def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """The log-probabilities of the int64 `token_ids`, [rows, any]."""
    return logits.log_softmax(dim=-1).gather(1, token_ids)


@op(outputs=_one_for_each_row)
def token_ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
    """How many tokens are at least as likely as each row's int64 token."""
    return (logits >= logits.gather(1, token_ids[:, None])).sum(dim=-1)
