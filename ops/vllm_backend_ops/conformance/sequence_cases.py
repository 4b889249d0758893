"""Conformance cases for attention, its caches and recurrent ops. Unwritten memory holds NaN."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.conformance.draw import (
    BFLOAT16_ROUNDINGS,
    Case,
    Draw,
    cases_of,
    sum_roundings,
)
from vllm_backend_ops.contracts.attention import paged_attention
from vllm_backend_ops.contracts.cache import cache_write, keys_and_values
from vllm_backend_ops.contracts.int8_cache import SCALE_BYTES, int8_cache_write, widened
from vllm_backend_ops.contracts.latent import latent_attention
from vllm_backend_ops.contracts.quantize import rotate
from vllm_backend_ops.contracts.relative import relative_attention
from vllm_backend_ops.contracts.spans import span_attention


def _int32(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _batch(draw: Draw, longest: int, most: int = 20) -> tuple[dict[str, Any], list[int], int]:
    """Draws prefills, decodes and empty sequences. Also returns their lengths and token count."""
    most = draw.tokens(most)
    counts = [draw.choice([0, 1, draw.size(most)]) if most else 0 for _ in range(draw.size(4))]
    counts[0] = most
    lengths = [count + draw.choice([0, draw.size(longest)]) for count in counts]
    starts = _int32([0, *accumulate(counts)])
    return {"query_starts": starts, "seq_lens": _int32(lengths)}, lengths, sum(counts)


def _cache(draw: Draw, blocks: int) -> Tensor:
    shape = blocks, draw.size(3), draw.choice([16, 32, 48]), 4 * draw.size(40)
    return torch.full(shape, torch.nan, dtype=draw.dtype)


def _heads(draw: Draw, tokens: int, heads: int, size: int) -> Tensor:
    return draw.choice([draw.rows(tokens, heads * size), draw.rows(tokens, heads, size)])


@cases_of("cache_write")
def _cache_write(draw: Draw) -> Case:
    cache, tokens = _cache(draw, 3), draw.tokens()
    key, value = (_heads(draw, tokens, cache.shape[1], cache.shape[3] // 2) for _ in range(2))
    slots = draw.distinct(3 * cache.shape[2], tokens)
    slots[1::4] = -1
    return Case({"key": key, "value": value, "kv_cache": cache, "slots": slots})


@cases_of("rotary_cache_write")
def _rotary_cache_write(draw: Draw) -> Case:
    arguments = _cache_write(draw).arguments
    (_, kv_heads, _, width), tokens = arguments["kv_cache"].shape, len(arguments["slots"])
    angles = 7 * draw.positive(30, draw.size(width // 4))
    arguments |= {
        "query": _heads(draw, tokens, kv_heads * draw.size(3), width // 2),
        "positions": draw.integers(0, 30, tokens),
        "cos_sin": torch.cat([angles.cos(), angles.sin()], dim=1),
        "interleaved": draw.choice([False, True]),
        "query_norm": draw.maybe(draw.normal(width // 2)),
        "key_norm": draw.maybe(draw.normal(width // 2)),
        "norm_eps": 0.01,
        "norm_after_rotary": draw.choice([False, True]),
    }
    if draw.seed % 5 == 2:
        arguments |= {"key": None, "value": None}
    return Case(arguments, sum_roundings(width), 16)


def _with_rounded_weights(case: Case, attend_to_sizes: Callable[..., Tensor]) -> Case:
    """Allows for the rounding of each weight, if the cache is bfloat16 or int8.

    `attend_to_sizes` is the op on the values' absolute values, which bounds what that can move.
    """
    if case.arguments["kv_cache"].dtype not in (torch.bfloat16, torch.int8):
        return case
    terms = attend_to_sizes(**case.arguments | {"query": case.arguments["query"].float()})
    assert case.magnitude is not None
    return replace(case, magnitude=case.magnitude + terms * BFLOAT16_ROUNDINGS / case.roundings)


def _on_sizes(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def attend_to_sizes(kv_cache: Tensor, **arguments: Any) -> Tensor:
        cache = widened(kv_cache) if kv_cache.dtype == torch.int8 else kv_cache.clone()
        keys_and_values(cache)[1].abs_()
        return attend(kv_cache=cache, **arguments)

    return attend_to_sizes


def _paged_attention(draw: Draw) -> Case:
    arguments, lengths, tokens = _batch(draw, 280)
    cache = _cache(draw, 19 * len(lengths))
    _, kv_heads, block_size, width = cache.shape
    table = draw.distinct(len(cache), len(cache)).view(len(lengths), -1)
    for blocks, length in zip(table, lengths, strict=True):
        positions = torch.arange(length)
        slots = blocks[positions // block_size] * block_size + positions % block_size
        key, value = draw.normal(2, length, kv_heads, width // 2).unbind()
        cache_write.reference(key, value, cache, slots)
    heads = kv_heads * draw.size(5)
    masks: list[dict[str, Any]] = [
        {},
        {"window": draw.size(150)},
        {"alibi_slopes": draw.positive(heads) / 8},
        {"prefix_lens": (_int32(lengths) - draw.integers(-3, 9, len(lengths))).clamp(min=0).int()},
    ]
    arguments |= masks[draw.seed % len(masks)] | {
        "query": draw.rows(tokens, heads * width // 2),
        "kv_cache": cache,
        "block_table": table.int(),
        "scale": (width / 2) ** -0.5,
        "soft_cap": draw.choice([0.0, 0.0, 2.0]),
        "sinks": draw.maybe(draw.normal(heads, dtype=torch.float32)),
    }
    # An error in a score is a relative one in its weight. Scores and values are within 4 or so.
    return Case(arguments, 4 * sum_roundings(width) + sum_roundings(300), 4)


def _with_int8_cache(case: Case) -> Case:
    """Converts a case's cache to int8. Unwritten bytes are -1, which makes their scales NaN."""
    floats = case.arguments["kv_cache"]
    cache = torch.full((*floats.shape[:3], floats.shape[3] + SCALE_BYTES), -1, dtype=torch.int8)
    keys, values = (each.flatten(0, 1) for each in keys_and_values(floats))
    slots = torch.arange(len(keys)).masked_fill(keys[:, 0, 0].isnan(), -1)
    int8_cache_write.reference(keys, values, cache, slots)
    return replace(case, arguments=case.arguments | {"kv_cache": cache}, dequantize_cache=widened)


def _int8_paged_attention(draw: Draw) -> Case:
    """Its queries are bfloat16 values once they are rotated, so no kernel's rounding moves them."""
    case = _paged_attention(draw)
    query, size = case.arguments["query"], case.arguments["kv_cache"].shape[3] // 2
    query = rotate(query.bfloat16().float(), size & -size)
    return _with_int8_cache(replace(case, arguments=case.arguments | {"query": query}))


_PAGED_SIZES = _on_sizes(paged_attention.reference)
cases_of("paged_attention")(
    lambda draw: _with_rounded_weights(_paged_attention(draw), _PAGED_SIZES)
)
cases_of("int8_cache_write")(lambda draw: _with_int8_cache(_cache_write(draw)))
cases_of("rotary_int8_cache_write")(lambda draw: _with_int8_cache(_rotary_cache_write(draw)))
cases_of("int8_paged_attention")(
    lambda draw: _with_rounded_weights(_int8_paged_attention(draw), _PAGED_SIZES)
)


@cases_of("span_attention")
def _span_attention(draw: Draw) -> Case:
    case = draw.choice([_paged_attention, _int8_paged_attention])(draw)
    arguments = {
        k: v for k, v in case.arguments.items() if k not in ("alibi_slopes", "prefix_lens")
    }
    lookaheads: list[int] = []
    for count in arguments["query_starts"].diff().tolist():
        while count:
            count -= (span := draw.size(count))
            lookaheads += draw.choice([[0] * span, list(reversed(range(span)))])
    case = replace(case, arguments=arguments | {"lookaheads": _int32(lookaheads)})
    return _with_rounded_weights(case, _on_sizes(span_attention.reference))


@cases_of("relative_attention")
def _relative_attention(draw: Draw) -> Case:
    case = _paged_attention(draw)
    kept = "query", "kv_cache", "block_table", "query_starts", "seq_lens", "scale"
    arguments = {name: case.arguments[name] for name in kept}
    heads = 2 * arguments["query"].shape[1] // arguments["kv_cache"].shape[3]
    reach = max(int(arguments["seq_lens"].max()) - 1, 0) + draw.choice([0, 5])
    arguments["biases"] = draw.normal(heads, 2 * reach + 1, dtype=torch.float32)
    case = replace(case, arguments=arguments)
    return _with_rounded_weights(case, _on_sizes(relative_attention.reference))


def _latent_cache(draw: Draw, blocks: int) -> Tensor:
    shape = blocks, 1, draw.choice([16, 32, 48]), draw.size(150)
    return torch.full(shape, torch.nan, dtype=draw.dtype)


@cases_of("latent_cache_write")
def _latent_cache_write(draw: Draw) -> Case:
    cache, tokens = _latent_cache(draw, 3), draw.tokens()
    slots = draw.distinct(3 * cache.shape[2], tokens)
    slots[1::4] = -1
    return Case({"x": draw.rows(tokens, cache.shape[3]), "kv_cache": cache, "slots": slots})


@cases_of("latent_attention")
def _latent_attention(draw: Draw) -> Case:
    arguments, lengths, tokens = _batch(draw, 280)
    cache = _latent_cache(draw, 19 * len(lengths))
    _, _, block_size, width = cache.shape
    table = draw.distinct(len(cache), len(cache)).view(len(lengths), -1)
    for blocks, length in zip(table, lengths, strict=True):
        positions = torch.arange(length)
        rows = draw.normal(length, width)
        cache[blocks[positions // block_size], 0, positions % block_size] = rows
    arguments |= {
        "query": draw.rows(tokens, draw.size(70) * width),
        "kv_cache": cache,
        "latent_size": draw.size(width),
        "block_table": table.int(),
        "scale": width**-0.5,
    }
    case = Case(arguments, 4 * sum_roundings(width) + sum_roundings(300), 4)
    return _with_rounded_weights(case, _attend_to_latent_sizes)


def _attend_to_latent_sizes(query: Tensor, kv_cache: Tensor, **arguments: Any) -> Tensor:
    """Puts the absolute values in front of each row, where the query is zero."""
    heads = query.unflatten(-1, (-1, kv_cache.shape[-1]))
    query = torch.cat([torch.zeros_like(heads), heads], dim=-1).flatten(1)
    return latent_attention.reference(query, torch.cat([kv_cache.abs(), kv_cache], -1), **arguments)


def _states(draw: Draw, *shape: int, dtype: torch.dtype) -> tuple[dict[str, Any], int]:
    arguments, lengths, tokens = _batch(draw, 9, 40)
    slots = draw.distinct(6, len(lengths))
    state = torch.full((6, 2, *shape), torch.nan, dtype=dtype)
    continuing = slots[arguments["seq_lens"] > arguments["query_starts"].diff()]
    state[continuing, 1] = draw.normal(len(continuing), *shape, dtype=dtype)
    return arguments | {"slots": slots.int(), "state": state[:, 1]}, tokens


@cases_of("causal_conv")
def _causal_conv(draw: Draw) -> Case:
    width, taps = draw.size(300), draw.size(5)
    arguments, tokens = _states(
        draw, taps - 1, width, dtype=draw.choice([torch.float32, draw.dtype])
    )
    arguments |= {"x": draw.rows(tokens, width), "weight": draw.rows(taps, width)}
    return Case(arguments | {"bias": draw.maybe(draw.normal(width))}, sum_roundings(taps), 16)


@cases_of("rg_lru")
def _rg_lru(draw: Draw) -> Case:
    blocks, size = draw.size(2), draw.size(260)
    arguments, tokens = _states(draw, width := blocks * size, dtype=torch.float32)
    gates = draw.normal(tokens, blocks, 2, size, scale=draw.choice([2, 100])).unbind(2)
    output_gate = draw.maybe(draw.rows(tokens, width))
    arguments |= {
        "x": draw.rows(tokens, width),
        "input_gate": gates[0],
        "recurrent_gate": gates[1],
        "decay_rates": 10 ** (8 * draw.positive(width) - 7),
        "input_bias": draw.maybe(draw.normal(width)),
        "recurrent_bias": draw.maybe(draw.normal(width)),
        "output_gate": output_gate,
        "output_bias": None if output_gate is None else draw.maybe(draw.normal(width)),
    }
    return Case(arguments, sum_roundings(20), 16)


def _scan(draw: Draw) -> dict[str, Any]:
    key_heads, group, depth, size = draw.size(2), draw.size(3), draw.size(70), draw.size(70)
    arguments, tokens = _states(draw, heads := key_heads * group, depth, size, dtype=torch.float32)
    return arguments | {
        "query": draw.rows(tokens, key_heads, depth, scale=depth**-0.5),
        "key": draw.rows(tokens, key_heads, depth, scale=depth**-0.5),
        "value": draw.rows(tokens, key_heads, group * size),
        "time_steps": draw.rows(tokens, key_heads, group),
        "step_bias": draw.normal(heads, dtype=torch.float32),
        "decay_rates": 10 ** (5 * draw.positive(heads) - 4),
    }


@cases_of("gated_delta_rule")
def _gated_delta_rule(draw: Draw) -> Case:
    arguments = _scan(draw)
    gates = draw.rows(*arguments["time_steps"].shape, scale=draw.choice([1, 50]))
    own = {"write_gates": gates, "most_written": draw.choice([1.0, 2.0])}
    return Case(arguments | own, sum_roundings(110), 16)


@cases_of("selective_scan")
def _selective_scan(draw: Draw) -> Case:
    arguments = _scan(draw)
    skip = draw.normal(len(arguments["step_bias"]), dtype=torch.float32)
    return Case(arguments | {"skip": skip}, sum_roundings(110), 32)
