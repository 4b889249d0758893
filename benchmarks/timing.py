"""Times functions in turns, since the machine's speed drifts, and prints the results."""

import time
from collections.abc import Callable, Mapping
from statistics import median

Rounds = dict[str, list[float]]


def in_turns(functions: Mapping[str, Callable[[], object]], rounds: int) -> Rounds:
    """Each one's seconds in each round, after a round that warms it up."""
    seconds: Rounds = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            seconds[name].append(time.perf_counter() - start)
    return {name: each[1:] for name, each in seconds.items()}


def speed_up(seconds: list[float], baseline: list[float]) -> str:
    ratios = [theirs / ours for ours, theirs in zip(seconds, baseline, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_heading(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
