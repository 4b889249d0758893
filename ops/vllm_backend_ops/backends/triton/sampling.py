"""Sampling and scoring."""

from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.backends.triton import launching
from vllm_backend_ops.backends.triton import sampling_kernels as kernels
from vllm_backend_ops.backends.triton.launching import cdiv, next_power_of_2, require, require_dtype

CHUNK = 2048
# One program reads a whole row, so it has as many threads as any GPU gives it.
_WHOLE_ROW = {"BLOCK": 8192, "num_warps": 16}


def _rows(logits: Tensor, **per_row: Tensor | None) -> dict[str, Any]:
    """Checks the logits and the vectors that go with them, and returns them as arguments."""
    require("logits", logits, None, None)
    require_dtype(torch.float32, logits=logits)
    if not logits.shape[1]:
        raise ValueError("logits must have at least one token")
    for name, vector in per_row.items():
        require(name, vector, len(logits))
    return {"logits": logits, "stride": logits.stride(0), "vocabulary": logits.shape[1], **per_row}


def _chunks(logits: Tensor, temperatures: Tensor | None) -> dict[str, Any]:
    """Sums up each chunk of each row, on the whole chip, for the kernel that follows."""
    shape = len(logits), cdiv(logits.shape[1], CHUNK)
    sums = {
        "peaks": logits.new_empty(shape),
        "masses": logits.new_empty(shape, dtype=torch.float64),
    }
    rows = _rows(logits, temperatures=temperatures)
    launching.launch(kernels.chunk_kernel, shape, **rows, **sums, BLOCK=CHUNK, num_warps=8)
    return sums | {"chunks": shape[1], "PADDED_CHUNKS": next_power_of_2(shape[1]), "BLOCK": CHUNK}


def apply_temperature(logits: Tensor, temperatures: Tensor) -> None:
    rows = _rows(logits, temperatures=temperatures)
    grid = len(logits), cdiv(logits.shape[1], CHUNK)
    launching.launch(kernels.temperature_kernel, grid, **rows, BLOCK=CHUNK)


def filter_logits(
    logits: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
) -> None:
    rows = _rows(logits, top_k=top_k, top_p=top_p, min_p=min_p)
    launching.launch(kernels.filter_kernel, (len(logits),), **rows, **_WHOLE_ROW)


def sample(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    rows = _rows(logits, temperatures=temperatures, seeds=seeds, positions=positions)
    out, chunks = logits.new_empty(len(logits), dtype=torch.int64), _chunks(logits, temperatures)
    launching.launch(kernels.sample_kernel, (len(logits),), **rows, **chunks, out=out, num_warps=8)
    return out


def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    rows = _rows(logits)
    require("token_ids", token_ids, len(logits), None)
    out, count = logits.new_empty(token_ids.shape), token_ids.shape[1]
    launching.launch(
        kernels.logprobs_kernel, (len(logits), cdiv(count, CHUNK)), **rows, **_chunks(logits, None),
        token_ids=token_ids, ids_stride=token_ids.stride(0), count=count, out=out,
    )  # fmt: skip
    return out


def token_ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
    rows, out = _rows(logits, token_ids=token_ids), logits.new_empty(len(logits), dtype=torch.int64)
    launching.launch(kernels.ranks_kernel, (len(logits),), **rows, out=out, **_WHOLE_ROW)
    return out
