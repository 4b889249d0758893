"""Measures what 4 bits would cost a head. It takes them only if that is little."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops import ops
from vllm_backend_ops.formats.int4 import Int4Weight
from vllm_backend_plugin.quantization.conversion.transform import InputTransform

MOST_KL = 0.01
"""It is the most that a whole model usually loses in int8."""

_POSITIONS, _LIKELY_TOKENS = 256, 32


def passes(heads: Mapping[str, Any], transforms: Mapping[str, InputTransform]) -> bool:
    """A head has no inputs in its transform if it must keep 8 bits, or if it never ran."""
    return bool(heads) and all(
        transforms[name].inputs and head_kl(head, transforms[name]) <= MOST_KL
        for name, head in heads.items()
    )


def head_kl(head: Any, transform: InputTransform) -> float:
    """Returns the mean KL that rounding the head adds, on inputs that had no part in the rounding.

    Only the rows of likely tokens are rounded, since the others hardly move the KL.
    """
    rows = torch.cat([*(transform.inputs or [])])
    count = min(_POSITIONS, -(-len(rows) // 8))
    seen, x = rows[:-count], rows[-count:].float()
    weight = head.weight[: head.org_vocab_size]
    bias = None if (bias := getattr(head, "bias", None)) is None else bias[: len(weight)].float()
    logits = ops.linear(x, weight, bias)
    likely = logits.topk(min(_LIKELY_TOKENS, len(weight))).indices.unique()

    tensors = replace(transform, inputs=[seen]).quantize(weight[likely])
    rounded = _loaded(tensors, x.shape[1]).linear(
        x, None, None if bias is None else bias[likely], None
    )
    expected = logits.log_softmax(dim=1)
    actual = logits.index_copy(1, likely, rounded).log_softmax(dim=1)
    return float((expected.exp() * (expected - actual)).sum(dim=1).mean())


def _loaded(tensors: dict[str, Tensor], inputs: int) -> Any:
    as_loaded = {name: each.to(Int4Weight.stored[name].dtype) for name, each in tensors.items()}
    as_loaded["qweight"] = Int4Weight.pack(tensors["qweight"])
    return Int4Weight.load(as_loaded | {"tables": tensors["tables"].flatten()}, range(inputs))
