"""Bounds a function's peak memory by running it on a few tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, slots=True)
class PerToken:
    """Marks an argument of `compute_in_loop` that has one row for each row of the input."""

    tensor: Tensor | None


def compute_in_loop(
    func: Callable[..., Tensor],
    input: Tensor,
    chunk_size: int,
    feature_size: int | None = None,
    **kwargs: Any,
) -> Tensor:
    """Returns `func(input, **kwargs)`, computed `chunk_size` rows at a time.

    `func` must treat rows independently. Arguments wrapped in `PerToken` are sliced along with
    the input; the others reach every call whole. The output has the dtype that `func` returns.
    `feature_size` is its width; left out, it is whatever `func` returns.
    """
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}.")
    rows = input.shape[0]
    per_token = {}
    for name, value in kwargs.items():
        if isinstance(value, PerToken):
            kwargs[name] = value.tensor
            if value.tensor is not None:
                per_token[name] = value.tensor
                if value.tensor.shape[:1] != (rows,):
                    raise ValueError(
                        f"{name} is marked PerToken, so it needs the input's {rows} rows, but its "
                        f"shape is {list(value.tensor.shape)}."
                    )

    if rows <= chunk_size:
        return _checked(func(input, **kwargs), rows, feature_size)

    output = None
    for start in range(0, rows, chunk_size):
        chunk = slice(start, min(start + chunk_size, rows))
        sliced = {name: tensor[chunk] for name, tensor in per_token.items()}
        result = _checked(func(input[chunk], **(kwargs | sliced)), chunk.stop - start, feature_size)
        if output is None:
            output = result.new_empty(rows, *result.shape[1:])
        output[chunk] = result
    assert output is not None
    return output


def _checked(result: Tensor, rows: int, feature_size: int | None) -> Tensor:
    shape = result.shape
    if shape[0] != rows:
        raise ValueError(f"func returned {shape[0]} rows for {rows}; it must keep their number.")
    if feature_size is not None and shape[-1] != feature_size:
        raise ValueError(f"func returned {shape[-1]} features, but feature_size is {feature_size}.")
    return result
