"""Drafts by prompt lookup: what followed the latest tokens where they last occurred."""

from typing import Any

import numpy as np

from vllm_backend_plugin.engine.speculation.budget import Budget
from vllm_backend_plugin.engine.speculation.drafter import Drafter, Guesses, no_guesses

_TOP_GRADE = 16


class PromptLookup(Drafter):
    """The n-gram drafter. A draft's grade is the length of the match that it continues."""

    def __init__(self, states: Any, shortest: int, longest: int) -> None:
        lengths = np.arange(_TOP_GRADE + 1)
        super().__init__(states, priors=lengths / (lengths + 4))
        self._match_lengths = shortest, longest

    def may_draft(self, row: int) -> bool:
        text, size = self._history[row, : self._lengths[row]].tobytes(), self._history.itemsize
        return text.find(text[-size * self._match_lengths[0] :], 0, -size) >= 0

    def _guess(self, rows: np.ndarray, limits: np.ndarray, budget: Budget) -> tuple[Guesses, float]:
        guesses = no_guesses(limits)
        for index, (row, limit) in enumerate(zip(rows, limits, strict=True)):
            tokens = self._history[row, : self._lengths[row]]
            if limit and (match := longest_match(tokens[:-1], tokens, *self._match_lengths)):
                end, length = match
                # What follows a match that runs into the present repeats itself.
                self._fill(guesses, index, np.resize(tokens[end : end + limit], limit), length)
        return guesses, 0

    def _fill(self, guesses: Guesses, index: int, tokens: np.ndarray, matched: int) -> None:
        count = len(tokens)
        guesses.tokens[index, :count] = tokens
        guesses.grades[index, :count] = np.minimum(matched + np.arange(count), _TOP_GRADE)


def longest_match(
    text: np.ndarray, latest: np.ndarray, shortest: int, longest: int
) -> tuple[int, int] | None:
    """Finds the longest run in `text` that equals the end of `latest`, and of those the last.

    It returns where that ends, and its length. Runs of over `longest` tokens count as equally long,
    but the length that is returned goes on up to the top grade.
    """
    ends, length = np.flatnonzero(text == latest[-1]) + 1, 1
    while len(ends) and length < min(max(longest, _TOP_GRADE), len(latest)):
        ends = ends[-1:] if length == longest else ends
        earlier = ends[ends > length]
        if not len(longer := earlier[text[earlier - length - 1] == latest[-length - 1]]):
            break
        ends, length = longer, length + 1
    return (int(ends[-1]), length) if len(ends) and length >= shortest else None
