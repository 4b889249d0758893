"""Allocates each op's outputs and calls its C++ kernel, which checks every argument."""

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_ops import _native


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def _quantized(rows: int, width: int) -> tuple[Tensor, Tensor]:
    return torch.empty(rows, width, dtype=torch.int8), _floats(rows)


def embedding(token_ids: Tensor, weight: Tensor) -> Tensor:
    out = _floats(token_ids.numel(), weight.shape[-1])
    _native.embedding(out, token_ids, weight)
    return out


def quantize(x: Tensor, smooth: Tensor | None = None, rotation: int = 1) -> tuple[Tensor, Tensor]:
    out = _quantized(x.shape[0], x.shape[-1])
    _native.quantize(*out, x, smooth, rotation)
    return out


def affine_quantize(
    x: Tensor, smooth: Tensor | None = None, rotation: int = 1, static_zero: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    out = *_quantized(x.shape[0], x.shape[-1]), _floats(x.shape[0])
    _native.affine_quantize(*out, x, smooth, rotation, static_zero)
    return out


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None = None
) -> Tensor:
    out = x.new_empty(x.shape)
    _native.norm(out, None, x, weight, None, eps, False, residual, None, 1)
    return out


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
) -> Tensor:
    out = x.new_empty(x.shape)
    _native.norm(out, None, x, weight, bias, eps, True, residual, None, 1)
    return out


def rms_norm_quant(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    smooth: Tensor | None = None,
    rotation: int = 1,
) -> tuple[Tensor, Tensor]:
    out = _quantized(x.shape[0], x.shape[-1])
    _native.norm(*out, x, weight, None, eps, False, residual, smooth, rotation)
    return out


def layer_norm_quant(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    smooth: Tensor | None = None,
    rotation: int = 1,
) -> tuple[Tensor, Tensor]:
    out = _quantized(x.shape[0], x.shape[-1])
    _native.norm(*out, x, weight, bias, eps, True, residual, smooth, rotation)
    return out


def scaled_add(
    x: Tensor, scale: float, other: Tensor | None = None, other_scale: float = 1.0
) -> Tensor:
    out = x.new_empty(x.shape)
    _native.scaled_add(out, x, scale, other, other_scale)
    return out


def activation(x: Tensor, activation: str) -> Tensor:
    out = x.new_empty(x.shape)
    _native.activation(out, None, x, activation, False, None, 1)
    return out


def activation_quant(
    x: Tensor, activation: str, smooth: Tensor | None = None, rotation: int = 1
) -> tuple[Tensor, Tensor]:
    out = _quantized(x.shape[0], x.shape[-1])
    _native.activation(*out, x, activation, False, smooth, rotation)
    return out


def gated_activation(x: Tensor, activation: str) -> Tensor:
    out = x.new_empty(x.shape[0], x.shape[-1] // 2)
    _native.activation(out, None, x, activation, True, None, 1)
    return out


def gated_activation_quant(
    x: Tensor, activation: str, smooth: Tensor | None = None, rotation: int = 1
) -> tuple[Tensor, Tensor]:
    out = _quantized(x.shape[0], x.shape[-1] // 2)
    _native.activation(*out, x, activation, True, smooth, rotation)
    return out


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[0])
    _native.linear(out, x, weight, bias, residual)
    return out


def weight_only_linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    weight_zeros: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[0])
    _native.weight_only_linear(out, x, weight, weight_scales, weight_zeros, bias, residual)
    return out


def pack_int8_weight(weight: Tensor) -> Tensor:
    if weight.dtype != torch.int8 or weight.ndim != 2:
        raise ValueError("weight must have dtype int8 and shape [outputs, inputs]")
    width, step, unsigned = _native.int8_layout()
    outputs, inputs = weight.shape
    padded = functional.pad(weight, (0, -inputs % step, 0, -outputs % width))
    if unsigned:
        padded = padded ^ -128
    panels = padded.reshape(padded.shape[0] // width, width, padded.shape[1] // step, step)
    header = torch.tensor([outputs, inputs, width, step, unsigned, 0, 0, 0])  # one cache line
    return torch.cat([header.view(torch.int8), panels.transpose(1, 2).flatten()])


def int8_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    out = torch.empty(x.shape[0], weight_scales.shape[0], dtype=out_dtype)
    _native.int8_linear(out, x, x_scales, weight, weight_scales, bias, residual)
    return out


def zero_point_terms(
    x: Tensor,
    x_scales: Tensor,
    x_zeros: Tensor | None,
    weight_scales: Tensor,
    weight_zeros: Tensor,
    weight_sums: Tensor,
    residual: Tensor | None = None,
) -> Tensor:
    out = _floats(x.shape[0], weight_scales.shape[0])
    _native.zero_point_terms(
        out, x, x_scales, x_zeros, weight_scales, weight_zeros, weight_sums, residual
    )
    return out


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], max(top_k, 0)
    out = torch.empty(shape, dtype=torch.int32), _floats(*shape)
    _native.route(*out, logits, renormalize)
    return out


def _expert_work(rows: int, experts: int, projected: int, width: int) -> tuple[Tensor, ...]:
    grouping = torch.empty(1 + 2 * rows + 3 * experts, dtype=torch.int32)
    return grouping, _floats(rows, projected), _floats(rows, width)


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    out, rows, width, inner = x.new_empty(x.shape), expert_ids.numel(), x.shape[-1], down.shape[-1]
    work = _expert_work(rows, gate_up.shape[0], 2 * inner, width)
    inputs = _floats(rows, width), _floats(rows, inner)
    rest = activation, gate_up_bias, down_bias, residual
    _native.experts(out, work, *inputs, x, expert_ids, expert_weights, gate_up, down, *rest)
    return out


def int8_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    gate_up_smooth: Tensor | None,
    gate_up_rotation: int,
    down: Tensor,
    down_scales: Tensor,
    down_smooth: Tensor | None,
    down_rotation: int,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    out, rows, width = x.new_empty(x.shape), expert_ids.numel(), x.shape[-1]
    projected = gate_up_scales.shape[-1]
    work = _expert_work(rows, gate_up.shape[0], projected, width)
    inputs = _quantized(rows, width), _quantized(rows, projected // 2)
    first = gate_up, gate_up_scales, gate_up_smooth, gate_up_rotation
    second = down, down_scales, down_smooth, down_rotation
    rest = activation, gate_up_bias, down_bias, residual
    _native.int8_experts(out, work, *inputs, x, expert_ids, expert_weights, *first, *second, *rest)
    return out


def cache_write(key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
    _native.cache_write(key, value, kv_cache, slots)


def rotary_cache_write(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    kv_cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool = False,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    norm_eps: float = 0.0,
    norm_after_rotary: bool = False,
) -> Tensor:
    out = query.new_empty(query.shape[0], query.shape[1:].numel())
    rotary = positions, cos_sin, interleaved
    norm = query_norm, key_norm, norm_eps, norm_after_rotary
    _native.rotary_cache_write(out, query, key, value, kv_cache, slots, *rotary, *norm)
    return out


def paged_attention(
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    prefix_lens: Tensor | None = None,
) -> Tensor:
    out = query.new_empty(query.shape)
    scoring = scale, window, soft_cap, sinks, alibi_slopes, prefix_lens
    _native.paged_attention(out, query, kv_cache, block_table, query_starts, seq_lens, *scoring)
    return out


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[0] * weight.shape[-1])
    _native.grouped_linear(out, x, weight, bias)
    return out


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
) -> Tensor:
    out = x.new_empty(x.shape)
    _native.causal_conv(out, x, weight, bias, state, slots, query_starts, seq_lens)
    return out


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
    out, sequences = x.new_empty(x.shape), (slots, query_starts, seq_lens)
    optional = input_bias, recurrent_bias, output_gate, output_bias
    _native.rg_lru(out, x, input_gate, recurrent_gate, decay_rates, state, *sequences, *optional)
    return out


def filter_logits(
    logits: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
) -> None:
    _native.filter_logits(logits, top_k, top_p, min_p)


def sample(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    out = torch.empty(logits.shape[0], dtype=torch.int64)
    _native.sample(out, logits, temperatures, seeds, positions)
    return out


def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    out = _floats(*token_ids.shape)
    _native.token_logprobs(out, logits, token_ids)
    return out


def token_ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
    out = torch.empty(logits.shape[0], dtype=torch.int64)
    _native.token_ranks(out, logits, token_ids)
    return out
