"""Cross-layer attention: which layers take their keys and values from an earlier one."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.distributed.utils import get_pp_indices

from vllm_backend_errors import RefusalError

KvStates = tuple[Tensor, Tensor]

# Under these names, a group's keys and values travel to the next pipeline stage.
SHARED_KV_NAMES = ("shared_key", "shared_value")


def share_factor(config: Any) -> int:
    """Returns f, where layer l uses the keys and values of layer l - l % f."""
    # Some configs list a factor although they do not use it.
    if not getattr(config, "use_cla", False):
        return 1
    factor = getattr(config, "cla_share_factor", None)
    if not isinstance(factor, int) or factor < 1:
        raise RefusalError(
            f"use_cla is set, so cla_share_factor must be a positive integer, not {factor!r}. "
            "Correct the model's config.json."
        )
    return factor


def stage_layers(layers: int, factor: int, stage: int, stages: int) -> range:
    """Returns a stage's layers: the user's split, or else one between groups if possible."""
    groups = -(-layers // factor)
    if envs.VLLM_PP_LAYER_PARTITION is not None or groups < stages:
        return range(*get_pp_indices(layers, stage, stages))
    first, end = get_pp_indices(groups, stage, stages)
    return range(first * factor, min(end * factor, layers))
