"""The base class of drafters, and the choice among what several of them guess."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vllm_backend_plugin.engine.speculation.budget import Acceptance, Budget


class Guesses(NamedTuple):
    """Draft tokens and their grades, each [requests, drafts]. Unused tokens are -1."""

    tokens: np.ndarray
    grades: np.ndarray


class Proposal(NamedTuple):
    tokens: np.ndarray
    chances: np.ndarray
    """The chance that each draft, and all those before it, are right."""
    seconds: float
    """About how long the drafting took."""


class Drafter(ABC):
    """Guesses tokens, and tracks how often its recent guesses were right."""

    def __init__(self, states: Any, priors: np.ndarray) -> None:
        """`states` are the runner's tables, which have a row for each request."""
        self._history, self._lengths = states.all_token_ids.numpy(), states.total_len.numpy()
        self._acceptance = Acceptance(priors)
        self._pending: dict[int, tuple[int, list[int], list[int]]] = {}

    def add_request(self, row: int, request: Any) -> None:
        """Takes note of the scheduler's `NewRequestData`."""
        self._pending.pop(row, None)

    def finish_request(self, row: int) -> None:  # noqa: B027
        """Takes note that a request has ended. Its row still holds its tokens."""

    def promise(self, budget: Budget, most: int) -> float:
        """Returns what its drafts for one request are usually worth, if they take time to make."""
        return np.inf

    def may_draft(self, row: int) -> bool:
        """A quick test between the steps of a burst. It may say yes wrongly, but never no."""
        return True

    def propose(self, rows: np.ndarray, limits: np.ndarray, budget: Budget) -> Proposal | None:
        """Guesses up to each request's limit of tokens."""
        self._acceptance.age()
        for row in self._pending.keys() & rows.tolist():
            self._score(row, *self._pending.pop(row))
        guesses, seconds = self._guess(rows, limits, budget)
        if guesses.tokens.max() < 0:  # Most steps of prompt lookup end here.
            return None
        tokens, grades = guesses.tokens.tolist(), guesses.grades.tolist()
        for row, own, own_grades in zip(rows.tolist(), tokens, grades, strict=True):
            self._pending[row] = int(self._lengths[row]), own, own_grades
        return Proposal(guesses.tokens, self._chances(guesses), seconds)

    @abstractmethod
    def _guess(self, rows: np.ndarray, limits: np.ndarray, budget: Budget) -> tuple[Guesses, float]:
        """Returns the requests' guesses, and the estimated seconds that making them took."""

    def _chances(self, guesses: Guesses) -> np.ndarray:
        each = self._acceptance.by_grade()[guesses.grades] * (guesses.tokens >= 0)
        return each.cumprod(axis=1)

    def _score(self, row: int, start: int, tokens: list[int], grades: list[int]) -> None:
        """Scores the last guesses. The first unverified one counts, so idle drafters learn too."""
        sampled = self._history[row, start : self._lengths[row]].tolist()
        for actual, token, grade in zip(sampled, tokens, grades, strict=False):
            if token >= 0:
                self._acceptance.observe(grade, actual == token)
            if actual != token:
                return


def no_guesses(limits: np.ndarray) -> Guesses:
    shape = len(limits), max(limits.max(), 1)
    return Guesses(np.full(shape, -1), np.zeros(shape, dtype=int))


def best_drafts(
    drafters: Sequence[Drafter], rows: np.ndarray, limits: np.ndarray, budget: Budget
) -> list[list[int]]:
    """Returns the drafts to verify. Each request's come from the drafter that promises the most.

    A drafter is spared the requests for which an earlier one has found more than it usually does.
    """
    best: Proposal | None = None
    for drafter in drafters:
        own_limits = limits
        if best:
            own_limits = limits * (
                budget.worth(best.chances) < drafter.promise(budget, limits.max())
            )
        if proposal := drafter.propose(rows, own_limits, budget):
            best = _better(best, proposal, budget) if best else proposal
    if best is None:
        return [[] for _ in rows]
    counts, _ = budget.best(best.chances, best.seconds)
    return [own[:count] for own, count in zip(best.tokens.tolist(), counts, strict=True)]


def _better(first: Proposal, second: Proposal, budget: Budget) -> Proposal:
    wins = budget.worth(second.chances) > budget.worth(first.chances)
    shape = len(wins), max(each.tokens.shape[1] for each in (first, second))
    tokens, chances = np.full(shape, -1), np.zeros(shape)
    for each, own in ((first, ~wins), (second, wins)):
        width = each.tokens.shape[1]
        tokens[own, :width], chances[own, :width] = each.tokens[own], each.chances[own]
    return Proposal(tokens, chances, first.seconds + second.seconds)
