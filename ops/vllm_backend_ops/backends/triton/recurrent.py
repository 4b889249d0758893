"""The convolution and the scan. Checking their slots waits for the device, so no graph does."""

from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.backends.triton import launching
from vllm_backend_ops.backends.triton.launching import cdiv, next_power_of_2, require, row_stride
from vllm_backend_ops.backends.triton.recurrent_kernels import causal_conv_kernel, rg_lru_kernel
from vllm_backend_ops.contracts.recurrent import require_blocks, require_slots

# A program waits for memory once a tile, so it takes several tokens at a time.
_CONV_TILE = {"ROWS": 32, "COLS": 64, "num_warps": 4}
_SCAN_TILE = {"ROWS": 8, "COLS": 128, "num_warps": 4}


def _scan(
    kernel: Any, x: Tensor, state: Tensor, sequences: tuple[Tensor, ...], **rest: Any
) -> Tensor:
    slots, query_starts, seq_lens = sequences
    require("slots", slots, len(seq_lens))
    require("query_starts", query_starts, len(seq_lens) + 1)
    if not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        require_slots(slots, len(state))
        starts = query_starts.tolist()
        if starts != sorted(starts) or (starts[0], starts[-1]) != (0, len(x)):
            raise ValueError(f"query_starts must rise from 0 to the number of tokens, {len(x)}")
    out = x.new_empty(x.shape)
    launching.launch(
        kernel, (len(seq_lens) if len(x) else 0, cdiv(x.shape[1], rest["COLS"])),
        x=x, x_stride=x.stride(0), state=state, slot_stride=state.stride(0),
        slots=slots, query_starts=query_starts, seq_lens=seq_lens,
        out=out, width=x.shape[1], **rest,
    )  # fmt: skip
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
    require("x", x, None, None)
    require("weight", weight, None, x.shape[1])
    require("bias", bias, x.shape[1])
    require("state", state, None, len(weight) - 1, x.shape[1])
    return _scan(
        causal_conv_kernel, x, state, (slots, query_starts, seq_lens),
        weight=weight, weight_stride=weight.stride(0), bias=bias, tap_stride=state.stride(1),
        TAPS=len(weight), PADDED_TAPS=next_power_of_2(len(weight)), **_CONV_TILE,
    )  # fmt: skip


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
    require("x", x, None, None)
    require("input_gate", input_gate, len(x), None, None)
    require_blocks(x, "the gates'", *input_gate.shape[1:])
    require("recurrent_gate", recurrent_gate, *input_gate.shape)
    require("output_gate", output_gate, *x.shape)
    require("state", state, None, x.shape[1])
    vectors = {
        "decay_rates": decay_rates,
        "input_bias": input_bias,
        "recurrent_bias": recurrent_bias,
        "output_bias": output_bias,
    }
    for name, vector in vectors.items():
        require(name, vector, x.shape[1])
    return _scan(
        rg_lru_kernel, x, state, (slots, query_starts, seq_lens), size=input_gate.shape[2],
        input_gate=input_gate, input_stride=input_gate.stride(0),
        input_block_stride=input_gate.stride(1),
        recurrent_gate=recurrent_gate, recurrent_stride=recurrent_gate.stride(0),
        recurrent_block_stride=recurrent_gate.stride(1),
        output_gate=output_gate, output_stride=row_stride(output_gate), **vectors, **_SCAN_TILE,
    )  # fmt: skip
