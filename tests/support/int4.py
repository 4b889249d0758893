"""Reads 4-bit weights as the manual describes them, with none of the plugin's code."""

import copy

import torch

from support.numerics import hadamard


def stored_levels(qweight, tables):
    rows, tables = [], tables.view(256, 16).tolist()
    for row in qweight.tolist():
        rows.append([])
        for start in range(0, len(row), 17):
            table, pairs = tables[row[start]], row[start + 1 : start + 17]
            rows[-1] += [table[pair % 16] for pair in pairs] + [table[pair // 16] for pair in pairs]
    return torch.tensor(rows, dtype=torch.float64)


def stored_weight(tensors):
    """Returns the float weight that the tensors of a 4-bit linear stand for."""
    smooth, block = tensors["smooth"], int(tensors["rotation_block"])
    levels = stored_levels(tensors["qweight"], tensors["tables"])[:, : len(smooth)]
    turned = levels * tensors["per_channel_scale"][:, None]
    return ((turned.view(-1, block) @ hadamard(block)).view_as(turned) * smooth).float()


def with_even_levels(model):
    """Returns a copy whose matrices are plainly rounded to 4 bits, 32 values at a time."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        if weight.ndim > 1 and min(weight.shape[-2:]) >= 16:
            groups = weight.data.view(-1, 32)
            steps = groups.abs().amax(dim=1, keepdim=True).clamp(min=1e-20) / 7.5
            groups.copy_(((groups / steps).floor().clamp(-8, 7) + 0.5) * steps)
    return model
