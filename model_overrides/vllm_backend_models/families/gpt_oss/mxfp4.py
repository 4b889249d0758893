"""The MXFP4 of GPT-OSS's experts. Each stack is stored as two halves: its blocks and its scales.

`blocks` [..., groups, 16] holds two values a byte, the low one first. `scales` [..., groups] holds
each group's exponent, plus 127.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_backend_errors import RefusalError
from vllm_backend_models.building.spec_model import NamedTensors
from vllm_backend_models.families.gpt_oss.stacks import each_expert, is_stacked

METHODS = "mxfp4", "gpt_oss_mxfp4"
VALUES = [sign * magnitude for sign in (1, -1) for magnitude in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_HALVES = "blocks", "scales"
_NOT_A_NUMBER = 255


def is_mxfp4(config: dict[str, Any]) -> bool:
    method = (config.get("quantization_config") or {}).get("quant_method")
    return config.get("model_type") == "gpt_oss" and method in METHODS


def set_aside(config: Any) -> None:
    """Makes vLLM see a float model, so that the platform can keep, widen or convert its experts."""
    if is_mxfp4(config.to_dict()):
        del config.quantization_config
        config.mxfp4_experts = True


def has_mxfp4_experts(config: Any) -> bool:
    return getattr(config, "mxfp4_experts", False)


def is_half(name: str) -> bool:
    return is_stacked(name) and name.rpartition("_")[2] in _HALVES


def require_pairs(names: Collection[str]) -> None:
    for stem in (name.rpartition("_")[0] for name in names if is_half(name)):
        if any(f"{stem}_{half}" not in names for half in _HALVES):
            raise RefusalError(f"The checkpoint needs both {stem}_blocks and {stem}_scales.")


def with_each_expert(
    weights: NamedTensors, suffix: str, convert: Callable[[Tensor, Tensor], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Replaces the halves of each stack with what `convert` makes of each expert's."""
    waiting: dict[str, Tensor] = {}
    for name, tensor in weights:
        if not is_half(name):
            yield name, tensor
            continue
        waiting[name], stem = tensor, name.rpartition("_")[0]
        if all(f"{stem}_{half}" in waiting for half in _HALVES):
            halves = (waiting.pop(f"{stem}_{half}") for half in _HALVES)
            yield from each_expert(stem, suffix, map(convert, *_checked(stem, *halves)))
    require_pairs(waiting)


def powers_of_two(scales: Tensor) -> Tensor:
    return torch.exp2(scales.float() - 127).bfloat16()


def widened(blocks: Tensor, scales: Tensor) -> Tensor:
    """Returns the weights in bfloat16, with nothing lost."""
    values, byte = torch.tensor(VALUES, dtype=torch.bfloat16), torch.arange(256)
    pairs = torch.stack([values[byte % 16], values[byte // 16]], dim=1)
    return (pairs[blocks.int()].flatten(-2) * powers_of_two(scales)[..., None]).flatten(-2)


def _checked(stem: str, blocks: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    is_in_bytes = {blocks.dtype, scales.dtype} == {torch.uint8}
    if scales.ndim != 3 or blocks.shape != (*scales.shape, 16) or not is_in_bytes:
        raise RefusalError(f"{stem}_blocks and {stem}_scales are not MXFP4, or do not match.")
    if (scales == _NOT_A_NUMBER).any():
        raise RefusalError(f"{stem}_scales is not finite. Download the model again.")
    return blocks, scales
