"""Undoes the converter's changes to the small parameters that recurrent layers share."""

import torch
from torch import Tensor

from vllm_backend_models.gguf.parameters import Parameters


def restore_convolutions(parameters: Parameters, module: str) -> None:
    """Puts back the convolution weights' middle dimension of size 1, which the converter drops."""
    parameters.change(rf"\.{module}\.weight", lambda x: x.reshaped(x.shape[0], 1, *x.shape[1:]))


def restore_decays(parameters: Parameters) -> None:
    parameters.change(r"\.A_log", lambda each: each.flattened().changed(_recover_a_log))


def _recover_a_log(negated_rates: Tensor) -> Tensor:
    """Recovers `A_log` from the stored float32 -exp(A_log), to which several logarithms round.

    Most originals are in bfloat16, so a bfloat16 is taken wherever it is one of them.
    """
    exact = negated_rates.double().neg().log()
    short, rounding = exact.bfloat16().double(), torch.finfo(torch.float32).eps
    return torch.where((short - exact).abs() <= rounding, short, exact).float()
