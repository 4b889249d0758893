import math

import pytest
import torch

from vllm_backend_ops import ops


def kept_tokens(logits, top_k, top_p, min_p):
    """Takes tokens from the most likely down, in Python floats."""
    weights = {token: math.exp(logit) for token, logit in enumerate(logits)}
    ranked = sorted(weights, key=weights.get, reverse=True)
    ranked = [token for token in ranked if weights[token] >= min_p * weights[ranked[0]]]
    ranked = ranked[: top_k or None]
    missing = top_p * sum(weights[token] for token in ranked)
    for count, token in enumerate(ranked, start=1):
        missing -= weights[token]
        if missing <= 0 and top_p < 1:
            return set(ranked[:count])
    return set(ranked)


@pytest.mark.parametrize("vocabulary", [1, 7, 1000, 5003])
def test_filter_logits(vocabulary):
    settings = [
        (top_k, top_p, min_p)
        for top_k in (0, 1, 5, 10_000)
        for top_p in (1e-6, 0.5, 0.9, 1.0)
        for min_p in (0.0, 0.05, 1.0)
    ]
    logits = 3 * torch.randn(len(settings), vocabulary) - 4
    top_k, top_p, min_p = torch.tensor(settings).T.contiguous()
    filtered = logits.clone()
    ops.filter_logits(filtered, top_k.int(), top_p, min_p)

    for before, after, setting in zip(logits, filtered, settings, strict=True):
        kept = after > -torch.inf
        assert set(kept.nonzero()[:, 0].tolist()) == kept_tokens(before.tolist(), *setting)
        assert torch.equal(after[kept], before[kept])


def test_filter_logits_keeps_ties_and_earlier_masks():
    logits = torch.tensor([[0.0, 2, 2, -torch.inf, 3], [-torch.inf, 1] + [-torch.inf] * 3])
    ops.filter_logits(logits, top_k=torch.tensor([2, 3], dtype=torch.int32))
    assert logits.isfinite().int().tolist() == [[0, 1, 1, 0, 1], [0, 1, 0, 0, 0]]


@pytest.mark.parametrize("varying", ["seeds", "positions"])
def test_sample_follows_the_distribution(varying):
    draws, temperature = 20_000, 0.7
    logits = torch.full((300,), -torch.inf)
    logits[::15] = torch.linspace(-1, 1, 20)
    counter, constant = torch.arange(draws), torch.full((draws,), -7)
    seeds, positions = (counter, constant) if varying == "seeds" else (constant, counter)

    tokens = ops.sample(
        logits.expand(draws, -1), torch.full((draws,), temperature), seeds, positions
    )

    counts = tokens.bincount(minlength=300)[::15]
    assert counts.sum() == draws
    expected = (logits[::15] / temperature).softmax(dim=0) * draws
    # Chi-squared with 19 degrees of freedom passes 43.8 once in a thousand.
    assert ((counts - expected) ** 2 / expected).sum() < 43.8


def test_a_draw_is_the_one_that_the_contract_states():
    arguments = 3 * torch.randn(40, 1000), torch.ones(40), *torch.randint(-(2**62), 2**62, (2, 40))
    assert torch.equal(ops.sample(*arguments), ops.sample.reference(*arguments))


def test_greedy_takes_the_first_most_likely_token():
    logits = torch.randn(3, 777)
    logits[0, 776], logits[1, [300, 20]], logits[2, 0] = 9, 9, 9
    zeros = torch.zeros(3, dtype=torch.int64)
    assert ops.sample(logits, torch.zeros(3), zeros, zeros).tolist() == [776, 20, 0]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_broken_logits_still_give_a_token(temperature):
    logits = torch.tensor([[torch.nan], [torch.inf], [-torch.inf], [0]]).repeat(1, 50)
    logits[3, 7] = torch.nan
    ops.filter_logits(logits, torch.full((4,), 3, dtype=torch.int32), torch.full((4,), 0.5))
    tokens = ops.sample(logits, torch.full((4,), temperature), torch.arange(4), torch.arange(4))
    assert all(0 <= token < 50 for token in tokens.tolist())


@pytest.mark.parametrize(("rows", "vocabulary"), [(0, 5), (1, 1), (9, 49_153)])
def test_logprobs_and_ranks(rows, vocabulary):
    logits = (5 * torch.randn(rows, vocabulary + 2) + 100)[:, :vocabulary]
    tokens = torch.randint(vocabulary, (rows, 4))
    expected = logits.double().log_softmax(dim=1).gather(1, tokens)
    torch.testing.assert_close(ops.token_logprobs(logits, tokens), expected.float())

    chosen = tokens[:, 0].contiguous()
    ranks = [int((row >= row[token]).sum()) for row, token in zip(logits, chosen, strict=True)]
    assert ops.token_ranks(logits, chosen).tolist() == ranks
