"""Cross-layer attention: which layers take their keys and values from an earlier one."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.distributed.utils import get_pp_indices

KvStates = tuple[Tensor, Tensor]

# Under these names, a group's keys and values travel to the next pipeline stage.
SHARED_KV_NAMES = ("shared_key", "shared_value")


def share_factor(config: Any) -> int:
    """Layer l uses the keys and values of layer l - l % factor."""
    # Some configs list a factor although they do not use it.
    if not getattr(config, "use_cla", False):
        return 1
    factor = getattr(config, "cla_share_factor", None)
    if not isinstance(factor, int) or factor < 1:
        raise ValueError(
            f"use_cla is set, so cla_share_factor must be a positive integer, not {factor!r}. "
            "Correct the model's config.json."
        )
    return factor


def stage_layers(layers: int, factor: int, stage: int, stages: int) -> range:
    """The user's split; else one between groups, if there are enough of them."""
    groups = -(-layers // factor)
    if envs.VLLM_PP_LAYER_PARTITION is not None or groups < stages:
        return range(*get_pp_indices(layers, stage, stages))
    first, end = get_pp_indices(groups, stage, stages)
    return range(first * factor, min(end * factor, layers))


def checked_projections(
    weights: Iterable[tuple[str, Tensor]], config: Any, whole: bool
) -> Iterator[tuple[str, Tensor]]:
    """Passes a checkpoint's tensors on, unless they contradict its config about who shares."""
    factor = share_factor(config)
    setting = f"cla_share_factor {factor}" if factor > 1 else "no cross-layer attention"
    remedy = "Correct use_cla and cla_share_factor in config.json."
    unseen = {(i, part) for i in range(0, config.num_hidden_layers, factor) for part in "kv"}
    for name, tensor in weights:
        if found := re.search(r"layers\.(\d+)\.self_attn\.([kv])_proj\.", name):
            layer = int(found[1])
            if layer % factor:
                raise ValueError(
                    f"With {setting}, layer {layer} uses the keys and values of layer "
                    f"{layer - layer % factor}, but the checkpoint has {name}. {remedy}"
                )
            unseen.discard((layer, found[2]))
        yield name, tensor
    if whole and unseen:
        layer, part = min(unseen)
        raise ValueError(
            f"With {setting}, layer {layer} makes its own keys and values, but the checkpoint has "
            f"no {part}_proj for it. {remedy}"
        )
