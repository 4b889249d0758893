"""Spares a process most garbage collections while it imports vLLM, which saves it seconds.

Those imports make a million objects and little garbage. Our .pth file does the same for `vllm`.
"""

import gc
import sys

_IMPORTING_THRESHOLD = 100_003  # It is odd, so that nobody else's setting is taken for ours.
_USUAL_THRESHOLD = 2000 if sys.version_info >= (3, 13) else 700


def collect_rarely() -> None:
    gc.set_threshold(_IMPORTING_THRESHOLD)


def collect_as_usual() -> None:
    """Ends `collect_rarely`, and leaves what has been imported out of all later collections."""
    if gc.get_threshold()[0] == _IMPORTING_THRESHOLD:
        gc.freeze()
        gc.set_threshold(_USUAL_THRESHOLD)
