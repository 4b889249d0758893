"""AWQ in the layout called GEMM, which is what AutoAWQ writes by default."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from vllm_backend_plugin.weights.schemes.config import UnsupportedSchemeError
from vllm_backend_plugin.weights.schemes.inferred import InferredConfig
from vllm_backend_plugin.weights.schemes.integers import PIECE, Integers, IntegerStorage, matrix
from vllm_backend_plugin.weights.sources.files import Headers

# A word holds eight neighbouring outputs, the even ones in its lower half.
_SHIFTS = 0, 16, 4, 20, 8, 24, 12, 28


@dataclass(frozen=True)
class AwqStorage(IntegerStorage):
    packed_parts = "qweight", "qzeros", "scales"
    widths = (4,)

    def read(self, parts: Mapping[str, Tensor]) -> Integers:
        words, zeros = (matrix(parts, part, torch.int32).T for part in ("qweight", "qzeros"))
        outputs, inputs = len(words) * len(_SHIFTS), words.shape[1]
        codes = map(_unpack_outputs, words.split(PIECE // len(_SHIFTS)))
        return Integers(outputs, inputs, codes, matrix(parts, "scales").T, _unpack_outputs(zeros))


def _unpack_outputs(words: Tensor) -> Tensor:
    shifts = torch.tensor(_SHIFTS, dtype=torch.int32)[:, None]
    return (words.contiguous()[:, None] >> shifts).to(torch.uint8).bitwise_and_(15).flatten(0, 1)


class AwqConfig(InferredConfig):
    flags = "awq", "awq_marlin", "auto_awq", "moe_wna16"
    weight_bits = 4

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        for key in ("version", "format", "checkpoint_format"):
            if (config.get(key) or "gemm").lower() != "gemm":
                raise UnsupportedSchemeError(f"AWQ with {key} {config[key]!r}, only for 'gemm'")
        if config.get("backend") == "llm-awq":
            raise UnsupportedSchemeError("AWQ with backend 'llm-awq'")
        if (bits := config["bits"]) != cls.weight_bits:
            raise UnsupportedSchemeError(f"AWQ with bits {bits!r}")
        return cls(AwqStorage(bits, None if config["group_size"] == -1 else config["group_size"]))

    def examine(self, headers: Headers) -> None:
        if scaled := next((name for name in headers if name.endswith(".act.scales")), None):
            raise UnsupportedSchemeError(f"AWQ's scaled activation functions, such as {scaled}")
        super().examine(headers)
