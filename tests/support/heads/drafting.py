"""What the kinds of head share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from support.checkpoints import (
    random_values,
    randomize_buffers,
    save_tiny,
)


@dataclass
class Drafting:
    model: Path
    speculative_config: dict | None
    """None where the head is inside the model's checkpoint."""
    oracle: Callable[[list[int], list[int]], torch.Tensor]
    """Takes all known tokens and some drafts, and returns a row of logits more than the drafts.

    Row d is for the token after `tokens + drafts[:d]`. The model has seen all of `tokens` but the
    last, and no draft. A token that the head cannot give has -inf.
    """


def randomized(head):
    for name, parameter in head.named_parameters():
        parameter.data = random_values(name, parameter.shape)
    randomize_buffers(head)
    return head.eval()


def drafting_with(method, folder):
    return {"method": method, "model": str(folder), "num_speculative_tokens": 3}


def causal_mask(length):
    return torch.full((1, 1, length, length), -torch.inf).triu(1)


def chained(run_head, states, next_tokens, drafts):
    """Runs a head on pairs of a state and the next token. Each draft adds a pair."""
    rows = []
    for count in range(len(drafts) + 1):
        outputs, logits = run_head(states, torch.tensor([[*next_tokens, *drafts[:count]]]))
        states = torch.cat([states, outputs[:, -1:]], dim=1)
        rows.append(logits[0, -1])
    return torch.stack(rows)


def tiny_saver(model_type, layers=3, **options):
    return partial(save_tiny, model_type=model_type, num_hidden_layers=layers, **options)
