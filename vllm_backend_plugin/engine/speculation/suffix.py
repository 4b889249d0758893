"""vLLM's `suffix` method: prompt lookup that also matches the answers to earlier requests."""

from collections import deque
from typing import Any

import numpy as np

from vllm_backend_plugin.engine.speculation.budget import Budget
from vllm_backend_plugin.engine.speculation.drafter import Guesses, no_guesses
from vllm_backend_plugin.engine.speculation.lookup import PromptLookup, longest_match

_SEPARATOR = -1


class EarlierAnswers(PromptLookup):
    """Drafts from the finished answers that have the request's `cache_salt`.

    Other salts' answers are not even searched, since the time that took would tell of them.
    """

    def __init__(self, states: Any, longest: int, most_tokens: int, most_answers: int) -> None:
        super().__init__(states, shortest=min(2, longest), longest=longest)
        self._prompt_lengths = states.prompt_len_np
        self._most_tokens, self._most_answers = most_tokens, most_answers
        self._salts: dict[int, str | None] = {}
        # Each salt's answers in one array, and the salt and length of all answers, oldest first.
        self._texts: dict[str | None, np.ndarray] = {}
        self._answers: deque[tuple[str | None, int]] = deque()
        self._tokens = 0

    def add_request(self, row: int, request: Any) -> None:
        super().add_request(row, request)
        self._salts[row] = request.cache_salt

    def finish_request(self, row: int) -> None:
        # The prompt's end tells how such an answer begins.
        first = max(self._prompt_lengths[row] - max(self._match_lengths), 0)
        tokens = self._history[row, first : self._lengths[row]]
        salt, answer = self._salts.pop(row), np.append(tokens, np.int32(_SEPARATOR))
        self._texts[salt] = np.concatenate([self._texts.get(salt, answer[:0]), answer])
        self._answers.append((salt, len(answer)))
        self._tokens += len(answer)
        while self._tokens > self._most_tokens or len(self._answers) > self._most_answers:
            salt, length = self._answers.popleft()
            self._tokens -= length
            # A view would keep the dropped tokens in memory.
            if len(rest := self._texts.pop(salt)[length:].copy()):
                self._texts[salt] = rest

    def may_draft(self, row: int) -> bool:
        return True  # An earlier answer may match.

    def _guess(self, rows: np.ndarray, limits: np.ndarray, budget: Budget) -> tuple[Guesses, float]:
        guesses = no_guesses(limits)
        for index, (row, limit) in enumerate(zip(rows, limits, strict=True)):
            if not limit or (text := self._texts.get(self._salts[row])) is None:
                continue
            latest = self._history[row, : self._lengths[row]]
            if match := longest_match(text, latest, *self._match_lengths):
                end, length = match
                following = text[end : end + limit]
                is_same_answer = (following != _SEPARATOR).cumprod(dtype=bool)
                self._fill(guesses, index, following[is_same_answer], length)
        return guesses, 0
