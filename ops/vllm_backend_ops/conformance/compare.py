"""Compares a kernel's result with the reference's, within the rounding error of the case."""

import torch
from torch import Tensor

from vllm_backend_ops.conformance.draw import Case

_EPSILON = torch.finfo(torch.float32).eps
# A value rounds the other way only if it lies within float32's error of a half step, or on one.
_MAX_OFF_BY_ONE_FRACTION = 0.05


def difference(
    actual: Tensor, expected: Tensor, case: Case, poisoned_row: int | None, scales: Tensor | None
) -> str | None:
    """Describes how `actual` differs from `expected`, or returns None if they agree.

    `poisoned_row` is an input row with a NaN or an infinity. `scales` are the row scales of
    `expected`, if it is an int8 output.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return (
            f"is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
        )
    wrong = _wrong(actual, expected, case) if expected.numel() else expected.bool()
    if poisoned_row is not None:
        wrong[poisoned_row] = False
        if actual[poisoned_row].isfinite().all() and not expected[poisoned_row].isfinite().all():
            return f"hides that row {poisoned_row} is not finite"
    if scales is not None:
        if isinstance(case.magnitude, Tensor):  # a row that has all but vanished is all error
            errors = case.roundings * _EPSILON * case.magnitude.amax(dim=-1)
            wrong[errors > scales / 100] = False
        near = wrong & ((actual.int() - expected.int()).abs() == 1)
        if near.sum() <= 2 + _MAX_OFF_BY_ONE_FRACTION * expected.numel():
            wrong &= ~near
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"is {actual[first].item():.8g} at {list(first)}, not {expected[first].item():.8g}; "
        f"{int(wrong.sum())} of its {wrong.numel()} values are wrong"
    )


def _wrong(actual: Tensor, expected: Tensor, case: Case) -> Tensor:
    if not expected.is_floating_point():
        return actual != expected
    info, exact = torch.finfo(expected.dtype), expected.double()
    sizes = exact.nan_to_num(0, 0, 0).abs()
    magnitude = case.magnitude
    if magnitude is None:
        magnitude = sizes.amax(dim=-1, keepdim=True) if sizes.ndim > 1 else sizes
    elif isinstance(magnitude, Tensor) and sizes.ndim == 1:  # the rows' scales
        magnitude = sizes + magnitude.nan_to_num(0, 0, 0).amax(dim=-1) / 127
    allowed = case.roundings * (_EPSILON * magnitude + torch.finfo(torch.float32).tiny)
    if case.roundings:  # then each side rounds once more, to the output's dtype
        allowed = allowed + info.eps * sizes.clamp(min=info.tiny)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return ~(same | ((actual.double() - exact).abs() <= allowed))
