"""Decides how many drafts are worth verifying, from what steps cost and how drafts have fared."""

import time
from collections.abc import Callable
from itertools import starmap

import numpy as np
from vllm.distributed import get_tp_group

from vllm_backend_plugin.runtime.graphs import MOST_MIXED_TOKENS

_TIMED_ROWS = 1, 2, 4, 6, 8, 16, 32
_SAMPLER_SHARE = 0.25
"""An unrecorded step also samples apart, and its odd rows fill tiles badly. Neither is timed."""
_CAUTION = 0.9
"""A draft must promise more than it costs, since both are estimates."""
_FEW_DRAFTS, _USUAL_GAIN = 7, 2
"""Drafters are compared by what a step with this many drafts costs, at this many tokens a step."""


class StepCosts:
    """The seconds that a model's step takes, by its number of tokens."""

    def __init__(self, rows: list[int], seconds: list[float]) -> None:
        self._rows, self._seconds = rows, np.maximum.accumulate(seconds)
        self.row_seconds = float(self._seconds[-1] / rows[-1])
        """What a token costs in a large step."""
        self.unrecorded_seconds = 0.0
        """What Python adds to a step that is too large to be recorded with drafts in it."""

    @classmethod
    def measure(cls, step: Callable[[int, bool], object], most_rows: int) -> "StepCosts":
        """Times `step`, which takes a number of tokens and whether a graph may be replayed."""

        def once(rows: int, replayed: bool) -> float:
            start = time.perf_counter()
            step(rows, replayed)
            return time.perf_counter() - start

        rows = [each for each in _TIMED_ROWS if each <= most_rows]
        # The first round records graphs, and a disturbance seldom hits all the others.
        kinds = [(1, False), *((each, True) for each in rows)]
        least = np.min([list(starmap(once, kinds)) for _ in range(4)], axis=0).tolist()
        eager, *seconds = get_tp_group().broadcast_object(least)  # Ranks must decide alike.
        costs = cls(rows, seconds)
        costs.unrecorded_seconds = max(eager - seconds[0], 0) + _SAMPLER_SHARE * seconds[0]
        return costs

    def __call__(self, rows: np.ndarray | int) -> np.ndarray:
        beyond = np.maximum(rows - self._rows[-1], 0) * self.row_seconds
        return np.interp(rows, self._rows, self._seconds) + beyond


class Acceptance:
    """How often drafts of each grade have been right lately. A drafter grades its own drafts."""

    _MEMORY, _PRIOR_WEIGHT = 0.995, 4

    def __init__(self, priors: np.ndarray) -> None:
        self._priors = priors
        self._right, self._seen = np.zeros(len(priors)), np.zeros(len(priors))

    def observe(self, grade: int, right: bool) -> None:
        self._right[grade] += right
        self._seen[grade] += 1

    def age(self) -> None:
        """Decays the counts toward the priors, so that drafting which has stopped is retried."""
        self._right *= self._MEMORY
        self._seen *= self._MEMORY

    def by_grade(self) -> np.ndarray:
        return (self._right + self._PRIOR_WEIGHT * self._priors) / (self._seen + self._PRIOR_WEIGHT)

    def overall(self, prior: float) -> float:
        weight = self._PRIOR_WEIGHT
        return float((self._right.sum() + weight * prior) / (self._seen.sum() + weight))


class Budget:
    """Chooses how many drafts to verify in one step, for requests of these `lengths`."""

    def __init__(self, costs: StepCosts, lengths: np.ndarray, width: int) -> None:
        self._costs = costs
        # A token's attention to twice as many keys as the model is wide costs as much as the rest.
        self._attention = costs.row_seconds * lengths / (2 * width)
        self.plain_seconds = float(costs(len(lengths)) + self._attention.sum())

    def worth(self, chances: np.ndarray, drafting_seconds: float = 0) -> np.ndarray:
        """Estimates the tokens that each request's drafts gain, less what their time would give.

        `drafting_seconds` is what making one draft takes.
        """
        requests = len(self._attention)
        row_seconds = (self._costs(requests + _FEW_DRAFTS) - self._costs(requests)) / _FEW_DRAFTS
        price = (row_seconds + drafting_seconds) * _USUAL_GAIN * requests / self.plain_seconds
        return np.maximum(chances - price, 0).sum(axis=-1)

    def best(self, chances: np.ndarray, drafting_seconds: float = 0) -> tuple[np.ndarray, float]:
        """Returns the draft count per request with the best tokens per second, and that rate.

        `chances` is [requests, drafts], and holds the chance that each and all before it are right.
        """
        requests, flat = len(chances), chances.ravel()
        order = np.argsort(-flat, kind="stable")[: np.count_nonzero(flat)]
        owners = order // chances.shape[1]
        tokens = requests + _CAUTION * np.append(0, flat[order].cumsum())
        seconds = self._costs(requests + np.arange(len(tokens))) + drafting_seconds
        seconds += self._attention.sum() + np.append(0, self._attention[owners].cumsum())
        seconds[max(MOST_MIXED_TOKENS - requests, 0) + 1 :] += self._costs.unrecorded_seconds
        count = (rates := tokens / seconds).argmax()
        return np.bincount(owners[:count], minlength=requests), float(rates[count])
