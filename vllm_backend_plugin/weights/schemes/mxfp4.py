"""GPT-OSS as it is published, with its experts in MXFP4 and all else in float."""

from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

from vllm_backend_models.families.gpt_oss import mxfp4
from vllm_backend_ops.formats.grouped import GroupedWeight
from vllm_backend_ops.formats.grouped_rows import UNIT, encode
from vllm_backend_ops.formats.nvfp4 import LEVELS
from vllm_backend_plugin.weights.schemes.config import QuantizedConfig
from vllm_backend_plugin.weights.schemes.integers import PIECE, unpacked
from vllm_backend_plugin.weights.schemes.parameters import Scheme
from vllm_backend_plugin.weights.schemes.storage import NamedTensors
from vllm_backend_plugin.weights.sources.files import Headers


class Mxfp4Config(QuantizedConfig):
    flags = mxfp4.METHODS
    weight_bits = 4

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    def examine(self, headers: Headers) -> None:
        mxfp4.require_pairs(headers)
        super().examine(headers)

    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        return Scheme(GroupedWeight) if ".experts." in name else None

    def is_packed(self, name: str, dtype: str) -> bool:
        return mxfp4.is_half(name)

    def translate(self, stored: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        return mxfp4.with_each_expert(stored, "qweight", _rows)


def _rows(blocks: Tensor, exponents: Tensor) -> Tensor:
    scales = mxfp4.powers_of_two(exponents) / 2  # The levels are twice the values.
    pieces = zip(blocks.split(PIECE), scales.split(PIECE), strict=True)
    return torch.cat([encode(unpacked(codes, 4), LEVELS, UNIT, own) for codes, own in pieces])
