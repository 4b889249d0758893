"""Trains the tables of levels that a 4-bit conversion uses, and prints them as JSON.

Rotated weights are nearly normal, so it is k-means on made-up normal rows, and sees no model.
"""

import json
import sys

import torch
from torch import Tensor

from vllm_backend_ops.formats.int4 import GROUP, LEVELS, TABLES, TOP_LEVEL
from vllm_backend_plugin.conversion.rounding import Tables

_ROUNDS, _WHOLE_ROUNDS = 80, 5


def made_up_groups(rows: int, width: int) -> Tensor:
    """Most rows are even. In a few, the rotated blocks differ much in size."""
    spread = 0.05 + 1.2 * torch.rand(rows, 1, 1) ** 6
    sizes = (spread * torch.randn(rows, width // 64, 1)).exp()
    weight = (sizes * torch.randn(rows, width // 64, 64)).flatten(1)
    return (weight * TOP_LEVEL / weight.abs().amax(dim=1, keepdim=True)).view(-1, GROUP)


def main() -> None:
    torch.manual_seed(0)
    groups = torch.cat(
        [made_up_groups(*size) for size in ((2048, 1024), (1024, 2048), (256, 8192))]
    )
    sizes = groups.square().mean(dim=1).sqrt().quantile((torch.arange(TABLES) + 0.5) / TABLES)
    # Each table starts near the best 16 levels for a normal variable, at a size of its own.
    normal = 2.7 * torch.erfinv(torch.linspace(-1, 1, 2 * LEVELS + 1)[1::2] * 0.92)
    levels = (normal + 0.07 * torch.randn(TABLES, LEVELS)) * sizes[:, None]
    for turn in range(_ROUNDS):
        table_ids, codes, _ = Tables(levels).nearest(groups)
        places = (table_ids[:, None].long() * LEVELS + codes).flatten()
        levels = levels.flatten().scatter_reduce(
            0, places, groups.flatten(), "mean", include_self=False
        )
        levels = levels.view(TABLES, LEVELS).sort().values.clamp(-TOP_LEVEL, TOP_LEVEL)
        if turn >= _ROUNDS - _WHOLE_ROUNDS:
            levels = levels.round()

    unseen = made_up_groups(256, 2048)
    error = (Tables(levels).nearest(unseen)[2] - unseen).square().sum() / unseen.square().sum()
    print(f"The squared error is {error:.3%} of the weights' energy.", file=sys.stderr)
    print("[\n" + ",\n".join(map(json.dumps, levels.int().tolist())) + "\n]")


if __name__ == "__main__":
    main()
