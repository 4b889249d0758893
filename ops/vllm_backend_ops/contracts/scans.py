"""The gated delta rule and Mamba2's selective scan, which keep a state matrix for each head.

They take packed sequences, as the ops in `recurrent` do. Each key head serves a group of value
heads, so `query` and `key` are [tokens, key heads, key size], `value` is [tokens, key heads,
group * value size], and `time_steps` is [tokens, key heads, group]. The float32 `state` is
[slots, value heads, key size, value size], and the result is [tokens, value heads * value size].

A head's step is softplus(time_steps + step_bias), and its state decays by exp(-decay_rates * step)
before each token is written. Those two are float32, with one for each value head.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_ops.contracts.heads import flat_heads
from vllm_backend_ops.contracts.recurrent import sequences_in
from vllm_backend_ops.op import op


def _like_values(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return flat_heads(value)


def _scan(
    query: Tensor,
    key: Tensor,
    decays: Tensor,
    written: Callable[[int, Tensor], Tensor],
    size: int,
    state: Tensor,
    *sequences: Tensor,
) -> Tensor:
    """Runs the recurrence that both scans share, one token at a time.

    `written(token, Sᵀk)` returns the value to add to the state under that token's key.
    """
    heads = decays.shape[1]
    query, key = (each.repeat_interleave(heads // key.shape[1], dim=1) for each in (query, key))
    y = decays.new_empty(len(decays), heads, size)
    for rows, kept, begins in sequences_in(state, (heads, key.shape[2], size), *sequences):
        if begins:
            kept.zero_()
        for token in range(rows.start, rows.stop):
            kept *= decays[token, :, None, None]
            recalled = torch.einsum("hk,hkv->hv", key[token], kept)
            kept += key[token, :, :, None] * written(token, recalled)[:, None]
            y[token] = torch.einsum("hk,hkv->hv", query[token], kept)
    return y


def _steps_and_values(value: Tensor, time_steps: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    steps = functional.softplus(time_steps.float().flatten(1) + bias)
    return steps, value.float().unflatten(2, (time_steps.shape[2], -1)).flatten(1, 2)


@op(outputs=_like_values, mutates=("state",))
def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    time_steps: Tensor,
    step_bias: Tensor,
    decay_rates: Tensor,
    state: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    write_gates: Tensor,
    most_written: float = 1.0,
) -> Tensor:
    """The gated delta rule: S += k (β (v - Sᵀk))ᵀ, and then y = Sᵀq / sqrt(key size).

    Here β = most_written * sigmoid(write_gates), which has the shape of `time_steps`. Queries and
    keys are first divided by sqrt(their sum of squares + 1e-6).
    """
    steps, values = _steps_and_values(value, time_steps, step_bias)
    betas = most_written * write_gates.float().flatten(1).sigmoid()[..., None]
    q, k = (x * (x.square().sum(2, True) + 1e-6).rsqrt() for x in (query.float(), key.float()))

    def written(token: int, recalled: Tensor) -> Tensor:
        return betas[token] * (values[token] - recalled)

    rest: Any = written, values.shape[2], state, slots, query_starts, seq_lens
    y = _scan(q * key.shape[2] ** -0.5, k, (-decay_rates * steps).exp(), *rest)
    return y.flatten(1).to(value.dtype)


@op(outputs=_like_values, mutates=("state",))
def selective_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    time_steps: Tensor,
    step_bias: Tensor,
    decay_rates: Tensor,
    state: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    skip: Tensor,
) -> Tensor:
    """Mamba2's selective scan: S += k (step * v)ᵀ, and then y = Sᵀq + skip * v.

    `skip` is float32, with one for each value head. Mamba2 calls the query C, the key B, the value
    x, and the skip D.
    """
    steps, values = _steps_and_values(value, time_steps, step_bias)
    stepped = steps[..., None] * values
    rest: Any = lambda token, _: stepped[token], values.shape[2], state, slots, query_starts
    y = _scan(query.float(), key.float(), (-decay_rates * steps).exp(), *rest, seq_lens)
    return (y + skip[:, None] * values).flatten(1).to(value.dtype)
