"""Sums over ranks that really run at the same time. Threads stand for their processes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from vllm_backend_ops import ops


def on_ranks(ranks, work, capacity=100):
    terms, turns = torch.zeros(ranks, 2, capacity), torch.zeros(ranks, 16, dtype=torch.int32)
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(lambda rank: work(rank, terms, turns), range(ranks)))


@pytest.mark.parametrize("ranks", [2, 5])
def test_every_rank_gets_the_sum_in_order_however_they_drift(ranks):
    steps = [torch.randn(ranks, rows, 30) * 10 ** torch.randn(ranks, 1, 1) for rows in range(1, 21)]

    def work(rank, *memory):
        results = []
        for index, x in enumerate(steps):
            time.sleep(0.003 * (index % ranks == rank))
            results += [op(x[rank], *memory, rank, 30) for op in (ops.sum_ranks, ops.gather_ranks)]
        return results

    expected = [each for x in steps for each in (sum(x), torch.cat([*x], dim=1))]
    for results in on_ranks(ranks, work):
        assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("rows", [1, 400])
def test_a_wait_is_bounded_and_names_the_missing_rank(rows):
    def work(rank, *memory):
        if rank != 1:
            with pytest.raises(RuntimeError, match="Rank 1 has not come"):
                ops.sum_ranks(torch.ones(rows, 100), *memory, rank, 0.02)
        return ops.scaled_add(torch.ones(400, 100), 2.0).unique().item()

    assert on_ranks(3, work, capacity=40_000) == [2, 2, 2]
