"""The base class of drafters, which tracks how often their recent drafts were accepted."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from vllm_backend_plugin.engine.speculation.budget import Acceptance, Budget


class Guesses(NamedTuple):
    """Draft tokens and their grades, each [requests, drafts]. Unused tokens are -1."""

    tokens: np.ndarray
    grades: np.ndarray


class Drafter(ABC):
    def __init__(self, states: Any, priors: np.ndarray) -> None:
        """`states` are the runner's tables, which have a row for each request."""
        self._history, self._lengths = states.all_token_ids.numpy(), states.total_len.numpy()
        self._acceptance = Acceptance(priors)
        self._pending: dict[int, tuple[int, list[int], list[int]]] = {}

    def forget(self, row: int) -> None:
        self._pending.pop(row, None)

    def propose(self, rows: np.ndarray, limits: np.ndarray, budget: Budget) -> list[list[int]]:
        """Returns each request's drafts, of which it may have up to its limit."""
        self._acceptance.age()
        for row in self._pending.keys() & rows.tolist():
            self._score(row, *self._pending.pop(row))
        guesses, seconds = self._guess(rows, limits, budget)
        if guesses.tokens.max() < 0:  # Most steps of prompt lookup end here.
            return [[] for _ in rows]
        counts, _ = budget.best(self._chances(guesses), seconds)
        tokens, grades = guesses.tokens.tolist(), guesses.grades.tolist()
        for row, own, own_grades in zip(rows.tolist(), tokens, grades, strict=True):
            self._pending[row] = int(self._lengths[row]), own, own_grades
        return [own[:count] for own, count in zip(tokens, counts, strict=True)]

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
