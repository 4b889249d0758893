"""What is drafted, and how much of it."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vllm_backend_plugin.engine.speculation.budget import Budget, StepCosts
from vllm_backend_plugin.engine.speculation.drafter import best_drafts
from vllm_backend_plugin.engine.speculation.lookup import PromptLookup, longest_match

# Up to eight tokens cost as much as one, and each further one an eighth of that.
COSTS = StepCosts([1, 8, 32], [1, 1, 4])


def budget(requests, length=0):
    return Budget(COSTS, np.full(requests, length), width=1024)


def test_the_match_is_the_latest_of_the_longest():
    choose = random.Random(0)
    for _ in range(500):
        tokens = choose.choices(range(2), k=choose.randint(1, 40))
        shortest, longest = sorted(choose.choices(range(1, 7), k=2))
        ends = [
            end
            for length in range(shortest, longest + 1)
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        match = longest_match(np.array(tokens[:-1]), np.array(tokens), shortest, longest)
        assert (match and match[0]) == (ends[-1] if ends else None)


@pytest.mark.parametrize(("requests", "each"), [(1, 6), (2, 3), (8, 0), (40, 0)])
def test_drafts_shrink_as_the_batch_fills(requests, each):
    counts, _ = budget(requests).best(np.full((requests, 6), 0.8).cumprod(axis=1))
    assert counts.tolist() == [each] * requests


def test_the_likeliest_drafts_get_the_room_and_long_contexts_get_less():
    chances = np.array([[0.3] * 6, [0.9] * 6]).cumprod(axis=1)
    assert budget(2).best(chances)[0].tolist() == [0, 6]
    assert budget(1, 16_384).best(chances[:1])[0] < budget(1).best(chances[:1])[0]


def test_lookup_stops_while_it_is_wrong_and_resumes_when_it_is_right():
    history, lengths = torch.zeros(1, 4000, dtype=torch.int32), torch.tensor([1])
    lookup = PromptLookup(SimpleNamespace(all_token_ids=history, total_len=lengths), 2, 4)
    dear = Budget(StepCosts([1, 8], [1, 3.8]), np.zeros(1), width=1024)

    def drafted_along(tokens):
        counts = []
        for token in tokens:
            history[0, lengths[0]] = token
            lengths[0] += 1
            counts += map(len, best_drafts([lookup], np.array([0]), np.array([4]), dear))
        return counts

    # Each long match leads to a token that has never been seen.
    misleading = drafted_along([each for new in range(100, 400) for each in (1, 2, 3, 4, new)])
    after_a_match = misleading[3::5]
    assert after_a_match[1] > 0
    assert not any(after_a_match[-100:])
    assert drafted_along([5, 6, 7] * 20)[-1] == 4


def test_drafts_that_end_recording_must_pay_for_that():
    costs, chances = StepCosts([1, 32], [1, 1.5]), np.full((16, 1), 0.2)
    assert Budget(costs, np.ones(16), 2048).best(chances)[0].sum() == 0
    chances[:2] = 0.9
    assert Budget(costs, np.ones(16), 2048).best(chances)[0].sum() == 2
    costs.unrecorded_seconds = 0.5
    assert Budget(costs, np.ones(16), 2048).best(chances)[0].sum() == 0
