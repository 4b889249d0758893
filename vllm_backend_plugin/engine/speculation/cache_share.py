"""Divides the KV cache's memory between the served model and a drafter."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.v1.kv_cache_interface import AttentionSpec

_SPARE_BLOCKS = 2  # vLLM keeps one empty, and the last of a context may be partly used.


def served_share(cache_bytes: int, layers: Collection[Any], draft_specs: Collection[Any]) -> int:
    """Returns the served model's bytes. The drafter needs a block for each of the model's."""
    # With several kinds of layer, a block serves as few layers as the rarest kind has.
    count = min(Counter(layer.manager_cls for layer in layers).values())
    own = count * min(_token_bytes(x.spec) for x in layers if isinstance(x.spec, AttentionSpec))
    return cache_bytes * own // (own + sum(map(_token_bytes, draft_specs)))


def crowds_out(config: VllmConfig, layers: Collection[Any], share: int) -> bool:
    """Tells whether the model's `share` may be too small for a context that the user has set."""
    needed = sum(
        layer.max_memory_usage_bytes(config) + _SPARE_BLOCKS * layer.spec.page_size_bytes
        for layer in layers
    )
    is_set = config.model_config.original_max_model_len != -1
    return get_tp_group().broadcast_object(is_set and share < needed)  # Ranks must decide alike.


def _token_bytes(spec: Any) -> int:
    return spec.page_size_bytes // spec.block_size
