"""The checks of `vllm-backend doctor`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Report:
    """The findings. Errors and warnings give a cause and a remedy. Errors would stop serving."""

    sections: dict[str, dict[str, Any]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
