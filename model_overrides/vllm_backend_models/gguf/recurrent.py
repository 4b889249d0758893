"""Undoes the converter's changes to the small parameters that recurrent layers share."""

import torch
from torch import Tensor

from vllm_backend_models.gguf.parameters import Parameters


def restore_convolutions(parameters: Parameters, module: str) -> None:
    """The converter drops their middle dimension, which is of size one."""
    parameters.change(rf"\.{module}\.weight", lambda x: x.reshaped(x.shape[0], 1, *x.shape[1:]))


def restore_decays(parameters: Parameters) -> None:
    parameters.change(r"\.A_log", lambda each: each.flattened().changed(_logarithms))


def _logarithms(negated_rates: Tensor) -> Tensor:
    """The converter keeps -exp(A_log) in float32, so neighbouring logarithms share a value.

    Most originals are in bfloat16, so a bfloat16 is taken wherever it is one of them.
    """
    exact = negated_rates.double().neg().log()
    short, rounding = exact.bfloat16().double(), torch.finfo(torch.float32).eps
    return torch.where((short - exact).abs() <= rounding, short, exact).float()
