"""Takes apart a linear that a checkpoint stores packed with others, in float or quantized."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from vllm_backend_errors import RefusalError

# These prepare the input, so each part gets a copy. So it does of any single number.
_INPUT_TENSORS = ".smooth", ".scale_to_int", ".input_order"


def unpacked(
    name: str,
    tensor: Tensor,
    packed: str,
    parts: Sequence[str],
    split_outputs: Callable[[Tensor], Sequence[Tensor]],
) -> Iterator[tuple[str, Tensor]]:
    """Yields a tensor of the linear called `packed` as the same tensor of each of its `parts`."""
    shared = name.endswith(_INPUT_TENSORS) or tensor.numel() == 1
    try:
        pieces = [tensor] * len(parts) if shared else split_outputs(tensor)
    except RuntimeError:
        raise RefusalError(
            f"{name} has the shape {list(tensor.shape)}, which does not divide into the "
            f"{' and '.join(parts)} that config.json describes."
        ) from None
    for part, piece in zip(parts, pieces, strict=True):
        yield name.replace(f".{packed}.", f".{part}."), piece.clone()
