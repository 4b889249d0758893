"""The vocabulary heads that drafts are drawn from. No answer depends on them, so one is cheap."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather

from vllm_backend_models.blocks.linear import Linear, WeightSource
from vllm_backend_models.heads.fused import Transform
from vllm_backend_ops.formats.grouped import GroupedWeight
from vllm_backend_ops.formats.grouped_rows import UNIT, encode

_ROWS_AT_ONCE = 256  # Their float copies then stay in the processor's cache.


def whole_head(lm_head: Any) -> Transform:
    """Binds a `ParallelLMHead`, with none of the model's adapters, scales or caps."""

    def logits(states: Tensor) -> Tensor:
        own = lm_head.quant_method.apply(lm_head, states)
        joined = tensor_model_parallel_all_gather(own) if lm_head.tp_size > 1 else own
        return joined[:, : lm_head.org_vocab_size]

    return logits


def cheap_head(lm_head: Any, tokens: int) -> Transform | None:
    """Returns a 4-bit copy of the head's first rows; or None if this rank cannot read those."""
    if lm_head.tp_size > 1 or lm_head.embedding_dim % UNIT:
        return None
    try:
        chunks = torch.arange(tokens, dtype=torch.int32).split(_ROWS_AT_ONCE)
        rows = torch.cat([_in_4_bits(_rows(lm_head, ids)) for ids in chunks])
    except NotImplementedError:
        return None
    packed = {"qweight": GroupedWeight.pack(rows)}
    return Linear(GroupedWeight.load(packed, range(lm_head.embedding_dim)))


def _rows(lm_head: Any, ids: Tensor) -> Tensor:
    if isinstance(method := lm_head.quant_method, WeightSource):
        return method.loaded_weight().rows(ids, torch.float32)
    return lm_head.weight[ids].float()


def _in_4_bits(rows: Tensor) -> Tensor:
    groups = rows.unflatten(1, (-1, UNIT))
    lowest, highest = groups.aminmax(dim=2)
    # The largest weight of each group gets the level -8, whichever its sign is.
    scales = (torch.where(highest > -lowest, highest, lowest) / -8).half()
    levels = (groups / scales[..., None]).nan_to_num_().round_().clamp_(-8, 7)
    return encode(levels.add_(8).flatten(1).to(torch.uint8), range(-8, 8), UNIT, scales)
