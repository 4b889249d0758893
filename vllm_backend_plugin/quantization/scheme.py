"""How one linear is quantized, whichever format said so."""

from dataclasses import dataclass
from typing import Literal

Inputs = Literal["per_token", "per_tensor"]


@dataclass(frozen=True)
class Scheme:
    inputs: Inputs | None
    """None keeps them in float."""
    tensors: frozenset[str] = frozenset()
    """Which of the optional ones in parameters.py the layer has."""
    asymmetric_inputs: bool = False
    group_size: int | None = None
    """How many inputs share a scale; by default, all."""
    padding: int = 1
    """Stored sizes may be rounded up to a multiple of this."""
