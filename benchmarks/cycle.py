"""The text that the model of made_up_head.py writes: one long cycle of distinct tokens.

No token comes twice in a lap, so prompt lookup finds nothing to draft.
"""

import random
from collections.abc import Iterator
from functools import cache
from itertools import count, pairwise

VOCABULARY = 248_320
LENGTH = 6144
"""The model spends one neuron of an MLP on each token."""
STRETCH = 128
"""The head is wrong on exactly a quarter of each stretch, so that no answer is lucky."""
_FIRST_WORD = 300
"""Below this are the end tokens and the single bytes."""


@cache
def tokens() -> tuple[int, ...]:
    """Mostly low ids, as in English. One in twenty is from the upper three quarters."""
    rng, quarter = random.Random(0), VOCABULARY // 4
    chosen = rng.sample(range(quarter, VOCABULARY), LENGTH // 20)
    # This draws without replacement, with odds that fall as a power of the id.
    common = sorted(range(_FIRST_WORD, quarter), key=lambda token: rng.expovariate(token**-1.5))
    chosen += common[: LENGTH - len(chosen)]
    rng.shuffle(chosen)
    return tuple(chosen)


def successors() -> list[int]:
    """What the model says after each of `tokens()`."""
    return [*tokens()[1:], tokens()[0]]


def guesses() -> list[int]:
    """What the head says after each of `tokens()`. Its mistakes are from half a lap away."""
    rng, right = random.Random(1), successors()
    guessed = right.copy()
    for start in range(0, LENGTH, STRETCH):
        for place in rng.sample(range(start, start + STRETCH), STRETCH // 4):
            guessed[place] = right[place - LENGTH // 2]
    return guessed


def prompts(length: int = 16) -> Iterator[list[int]]:
    """Each leads into the next stretch."""
    for end in count(0, STRETCH):
        yield [tokens()[place % LENGTH] for place in range(end - length, end)]


def is_followed_by(text: list[int]) -> bool:
    return set(pairwise(text)) <= set(zip(tokens(), successors(), strict=True))
