"""The choices that a conversion leaves to the user."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vllm_backend_plugin.weights.schemes import smoothquant

CALIBRATION_TEXT = Path(__file__).with_name("calibration.jsonl")
_MORE_TEXT = Path(__file__).with_name("calibration_4_bits.jsonl")

USUAL_ROTATION, WIDE_ROTATION = 64, 2048
"""The widest rotation blocks. Wide ones are more accurate, but tie a checkpoint to its ranks."""


@dataclass(frozen=True)
class Recipe:
    alpha: float | Literal["search", "off"] = 0.5
    activations: smoothquant.Inputs = "per_token"
    largest_rotation: int = USUAL_ROTATION
    keep_float: tuple[str, ...] = ()
    mlu_layout: bool = False
    ranks: int = 1
    """The tensor-parallel size that the rotation must suit."""
    calibration_tokens: int = 8192
    bits: int = 8
    keep_int8: tuple[str, ...] = ()
    """Patterns for the linears that keep 8 bits among 4-bit ones."""

    @property
    def built_in_texts(self) -> list[Path]:
        """The default calibration texts. Error feedback, in 4 bits, needs several times more."""
        return [CALIBRATION_TEXT, *([_MORE_TEXT] if self.bits == 4 else [])]

    @property
    def centred_head(self) -> bool:
        """Whether the head's input is mean-centred, which plain SmoothQuant never does."""
        return self.largest_rotation > 1 and not self.mlu_layout

    @property
    def quantizes_towers(self) -> bool:
        """Whether image and audio encoders are quantized. Our few samples give no static scale."""
        return self.activations == "per_token" and not self.mlu_layout

    def config(
        self, tied_table: bool = False, int4_head: bool = False
    ) -> smoothquant.SmoothQuantConfig:
        mode = smoothquant.PLAIN if self.mlu_layout else smoothquant.ROTATED
        of_int8 = self.keep_float, self.activations, mode, self.centred_head
        return smoothquant.SmoothQuantConfig(
            *of_int8, self.bits, self.keep_int8, tied_table, int4_head
        )
