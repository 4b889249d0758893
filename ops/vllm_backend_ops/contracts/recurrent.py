"""The recurrent block of Griffin and RecurrentGemma.

The ops that carry a state take packed sequences, described by three int32 tensors. Sequence i has
`seq_lens[i]` tokens so far, of which the last are the rows of `x` from `query_starts[i]` up to
`query_starts[i + 1]`. Its state is row `slots[i]` of `state`, which no other sequence may have. A
sequence that begins in this call ignores what its slot held.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_ops.op import like_first, op


def require_blocks(x: Tensor, owner: str, blocks: int, size: int) -> None:
    if x.shape[1] != blocks * size:
        raise ValueError(f"x is {x.shape[1]} wide, which must be {owner} {blocks} blocks of {size}")


def require_slots(slots: Tensor, count: int) -> None:
    for slot in slots.tolist():
        if not 0 <= slot < count:
            raise ValueError(f"slots holds {slot}, outside [0, {count})")


def _grouped_output(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0] * weight.shape[-1])


@op(outputs=_grouped_output)
def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A block-diagonal linear. `weight` is [blocks, inputs, outputs], `bias` [blocks, outputs]."""
    require_blocks(x, "the weight's", *weight.shape[:2])
    y = torch.einsum("tbi,bio->tbo", x.float().unflatten(1, weight.shape[:2]), weight.float())
    return (y if bias is None else y + bias.float()).flatten(1).to(x.dtype)


def sequences_in(
    state: Tensor, shape: tuple[int, ...], slots: Tensor, query_starts: Tensor, seq_lens: Tensor
) -> Iterator[tuple[slice, Tensor, bool]]:
    """Yields (rows, state, whether it starts in this call) for each sequence that has tokens."""
    if state.shape[1:] != shape:
        sizes = ", ".join(map(str, shape))
        raise ValueError(f"state must have shape [any, {sizes}], not {list(state.shape)}")
    require_slots(slots, len(state))
    bounds = pairwise(query_starts.tolist())
    for slot, (begin, end), length in zip(slots.tolist(), bounds, seq_lens.tolist(), strict=True):
        if end > begin:
            yield slice(begin, end), state[slot], length == end - begin


@op(outputs=like_first, mutates=("state",))
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
) -> Tensor:
    """A causal depthwise convolution over time.

    `weight` is [taps, width], and its last row multiplies the current token.
    `state` [slots, taps - 1, width] holds each sequence's latest inputs, the oldest first.
    """
    y, shape = torch.empty_like(x, dtype=torch.float32), (len(weight) - 1, x.shape[1])
    for rows, earlier, begins in sequences_in(state, shape, slots, query_starts, seq_lens):
        inputs = torch.cat([earlier.new_zeros(shape) if begins else earlier, x[rows].float()])
        y[rows] = (inputs.unfold(0, len(weight), 1) * weight.float().T).sum(dim=-1)
        earlier.copy_(inputs[rows.stop - rows.start :])
    return (y if bias is None else y + bias.float()).to(x.dtype)


def _biased(gate: Tensor, bias: Tensor | None) -> Tensor:
    return gate.float().flatten(1) + (0 if bias is None else bias.float())


@op(outputs=like_first, mutates=("state",))
def rg_lru(
    x: Tensor,
    input_gate: Tensor,
    recurrent_gate: Tensor,
    decay_rates: Tensor,
    state: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    input_bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    output_gate: Tensor | None = None,
    output_bias: Tensor | None = None,
) -> Tensor:
    """Griffin's real-gated linear recurrent unit (RG-LRU). For each token it computes y:

        i = sigmoid(input_gate + input_bias)
        a = exp(-decay_rates * sigmoid(recurrent_gate + recurrent_bias))
        h = a * h + sqrt(1 - a²) * i * x, or i * x for a sequence's first token
        y = h * gelu_tanh(output_gate + output_bias)

    The first two gates are [tokens, blocks, size], and may be views of one fused `grouped_linear`'s
    output. `state` [slots, width] and `decay_rates` [width], which is 8 softplus(Λ), are float32.
    """
    require_blocks(x, "the gates'", *input_gate.shape[1:])
    gated = x.float() * _biased(input_gate, input_bias).sigmoid()
    log_a = -decay_rates * _biased(recurrent_gate, recurrent_bias).sigmoid()
    a, y = log_a.exp(), gated * (-torch.expm1(2 * log_a)).sqrt()
    for rows, kept, begins in sequences_in(state, x.shape[1:], slots, query_starts, seq_lens):
        first = rows.start
        y[first] = gated[first] if begins else y[first] + a[first] * kept
        for token in range(first + 1, rows.stop):
            y[token].addcmul_(a[token], y[token - 1])
        kept.copy_(y[rows.stop - 1])
    if output_gate is not None:
        y = y * functional.gelu(_biased(output_gate, output_bias), approximate="tanh")
    return y.to(x.dtype)
