"""Conformance cases for norms, activations, quantization, sampling and collectives."""

from functools import partial
from typing import Any

import torch

from vllm_backend_ops.conformance.draw import MAKERS, Case, Draw, cases_of, sum_roundings
from vllm_backend_ops.contracts.ranks import TURN_WIDTH

_ACTIVATIONS = "silu", "gelu", "gelu_tanh", "quick_gelu"


def _width(draw: Draw, quantizes: bool) -> tuple[int, dict[str, Any]]:
    """Draws a width, with the `smooth` and `rotation` arguments that suit it."""
    if not quantizes:
        return draw.size(300), {}
    rotation = draw.choice([1, 2, 8, 64, 128])
    width = rotation * draw.size(300 // rotation)
    return width, {"smooth": draw.maybe(draw.positive(width)), "rotation": rotation}


def _norm(draw: Draw, centred: bool, quantizes: bool) -> Case:
    tokens, (width, quantizing) = draw.tokens(), _width(draw, quantizes)
    if centred and width < 8:  # the mean would cancel all but rounding errors
        width, quantizing = 8, {}
    arguments = {
        "x": draw.hostile_rows(tokens, width),
        "weight": draw.maybe(draw.normal(width)),
        "eps": draw.choice([1e-6, 0.1]),
        "residual": draw.maybe(draw.rows(tokens, width)),
    }
    bias = {"bias": draw.maybe(draw.normal(width))} if centred else {}
    return Case(arguments | bias | quantizing, sum_roundings(width))


def _activation(draw: Draw, gated: bool, quantizes: bool) -> Case:
    tokens, (width, quantizing) = draw.tokens(), _width(draw, quantizes)
    name = draw.choice([*_ACTIVATIONS, *["clamped_swiglu"] * gated])
    x = draw.hostile_rows(tokens, width * (1 + gated)).mul_(4 if name == "clamped_swiglu" else 1)
    # Where it all but vanishes, its error is still in proportion to its input.
    sizes = x.float().abs().unflatten(1, (1 + gated, width))
    magnitude = sizes[:, 0] * (sizes[:, 1] + (name == "clamped_swiglu") if gated else 1)
    return Case({"x": x, "activation": name} | quantizing, 16, magnitude)


for _quantizes, _suffix in ((False, ""), (True, "_quant")):
    MAKERS[f"rms_norm{_suffix}"] = partial(_norm, centred=False, quantizes=_quantizes)
    MAKERS[f"layer_norm{_suffix}"] = partial(_norm, centred=True, quantizes=_quantizes)
    MAKERS[f"activation{_suffix}"] = partial(_activation, gated=False, quantizes=_quantizes)
    MAKERS[f"gated_activation{_suffix}"] = partial(_activation, gated=True, quantizes=_quantizes)


@cases_of("quantize")
def _quantize(draw: Draw) -> Case:
    width, quantizing = _width(draw, quantizes=True)
    return Case({"x": draw.hostile_rows(draw.tokens(), width)} | quantizing, sum_roundings(128))


@cases_of("affine_quantize")
def _affine_quantize(draw: Draw) -> Case:
    width, quantizing = _width(draw, quantizes=True)
    x, zero = draw.rows(draw.tokens(), width, scale=90), draw.choice([None, None, -128, 0, 37])
    return Case({"x": x, "static_zero": zero} | quantizing, sum_roundings(128))


@cases_of("scaled_add")
def _scaled_add(draw: Draw) -> Case:
    shape = draw.tokens(), draw.size(300)
    x, other = draw.hostile_rows(*shape), draw.rows(*shape)
    arguments = {"x": x, "scale": 0.3, "other": draw.maybe(other), "other_scale": -7.5}
    return Case(arguments, 4, x.float().abs() + 7.5 * other.float().abs())


@cases_of("embedding")
def _embedding(draw: Draw) -> Case:
    table = draw.rows(draw.size(50), draw.size(9000))  # A recurrent state is one wide row.
    return Case({"token_ids": draw.integers(0, len(table), draw.tokens()).int(), "weight": table})


def _logits(draw: Draw) -> torch.Tensor:
    """Draws logits that have ties, and tokens that are ruled out."""
    logits = draw.rows(draw.tokens(8), draw.size(700), scale=4, dtype=torch.float32)
    logits.copy_(logits.round(decimals=1))[:, 1::5] = -torch.inf
    return logits


@cases_of("apply_temperature")
def _apply_temperature(draw: Draw) -> Case:
    rows = len(logits := _logits(draw))
    return Case({"logits": logits, "temperatures": draw.positive(rows) * draw.integers(0, 3, rows)})


@cases_of("filter_logits")
def _filter_logits(draw: Draw) -> Case:
    rows = len(logits := _logits(draw))
    limits = {
        "top_k": draw.integers(0, logits.shape[1] + 2, rows).int(),
        "top_p": draw.positive(rows).clamp(max=1),
        "min_p": draw.positive(rows) / 4,
    }
    return Case({"logits": logits} | {name: draw.maybe(each) for name, each in limits.items()})


@cases_of("sample")
def _sample(draw: Draw) -> Case:
    rows = len(logits := _logits(draw))
    return Case(
        {
            "logits": logits,
            "temperatures": draw.positive(rows) * draw.integers(0, 3, rows),
            "seeds": draw.integers(-(2**62), 2**62, rows),
            "positions": draw.integers(0, 10**6, rows),
        }
    )


@cases_of("token_logprobs")
def _token_logprobs(draw: Draw) -> Case:
    rows, vocabulary = (logits := _logits(draw)).shape
    token_ids = draw.integers(0, vocabulary, rows, draw.size(9))
    return Case({"logits": logits, "token_ids": token_ids}, sum_roundings(vocabulary), 20)


@cases_of("token_ranks")
def _token_ranks(draw: Draw) -> Case:
    rows, vocabulary = (logits := _logits(draw)).shape
    return Case({"logits": logits, "token_ids": draw.integers(0, vocabulary, rows)})


def _heads(draw: Draw) -> torch.Tensor:
    return draw.rows(draw.tokens(), draw.size(5), draw.size(140))


@cases_of("gate")
def _gate(draw: Draw) -> Case:
    x, name = _heads(draw), draw.choice(["none", "sigmoid", "silu", "gelu_tanh"])
    gates = draw.rows(*x.shape[:2], draw.choice([1, x.shape[2]]), scale=3)
    magnitude = (x.float().abs() * (gates.float().abs() + 1)).flatten(1)
    return Case({"x": x, "gates": gates, "activation": name}, 16, magnitude)


@cases_of("head_norm")
def _head_norm(draw: Draw) -> Case:
    x = _heads(draw)
    weight = draw.choice([draw.rows(*x.shape[1:]), draw.normal(x.shape[2]).expand(x.shape[1:])])
    arguments = {"x": x, "weight": draw.maybe(weight), "eps": draw.choice([1e-6, 0.1])}
    return Case(arguments, sum_roundings(x.shape[2]))


@cases_of("join_heads")
def _join_heads(draw: Draw) -> Case:
    first = _heads(draw)
    return Case({"first": first, "second": draw.maybe(draw.rows(*first.shape[:2], draw.size(70)))})


@cases_of("sum_ranks")
@cases_of("gather_ranks")
def _over_ranks(draw: Draw) -> Case:
    """Draws an exchange to which the other ranks have already posted. Turns may wrap round."""
    x, ranks = draw.rows(draw.tokens(), draw.size(300)), draw.size(5)
    terms = draw.normal(ranks, 2, x.shape[1] * draw.size(20) + draw.size(9), dtype=torch.float32)
    rank, turn = draw.choice(range(ranks)), draw.choice([0, 7, -3, 2**31 - 2])
    turns = torch.full((ranks, TURN_WIDTH), turn, dtype=torch.int32) + 100
    turns[rank] = turn
    return Case({"x": x, "terms": terms, "turns": turns, "rank": rank, "timeout_seconds": 1.0})
