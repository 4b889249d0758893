"""Cuts a long text down before it is tokenized, without changing the tokens that will be kept.

A tokenizer takes over 100 bytes for each character, even where it truncates its output.
"""

from collections.abc import Iterator
from typing import Any

from vllm.exceptions import VLLMValidationError

_SPARE_TOKENS = 256
"""The margin between a cut and the kept tokens, since a cut changes the tokens beside it."""
_CHARACTERS_PER_TOKEN = 6
"""A first estimate, which is enough for most text. Other text takes more tries."""
_SEARCHED_CHARACTERS = 2**20
_COUNTED_CHARACTERS = 2**16


def kept_tokens(params: Any) -> int | None:
    """Returns how many tokens vLLM's `TokenizeParams` truncate to, or None if they do not."""
    kept = params.truncate_prompt_tokens
    return params.max_truncation_tokens if kept is not None and kept < 0 else kept


def clip_for(tokenizer: Any, text: str, params: Any, side: str) -> str:
    """Returns a piece of `text` to which `params` give the same tokens, or the same refusal."""
    if (kept := kept_tokens(params)) is not None:
        return clip(tokenizer, text, kept, side)
    if (most := params.max_input_tokens) is None:
        return text
    return next((piece for piece, _ in _long_pieces(tokenizer, text, most, "right")), text)


def clip(tokenizer: Any, text: str, kept: int, side: str) -> str:
    """Returns a piece that has over `kept` tokens, the same as the text's after truncation."""
    ends = slice(kept) if side == "right" else slice(-1, -kept - 1, -1)
    for piece, tokens in _long_pieces(tokenizer, text, kept, side):
        # Within a run of digits or of one repeated string, every token can depend on where the run
        # was cut. Moving the cut by a character, and by one repeat, shows whether they do.
        from_cut = piece if side == "left" else piece[::-1]
        shifts = {1, max(1, from_cut.find(from_cut[:64], 1))}
        others = (encode(tokenizer, _piece(text, len(piece) + each, side)) for each in shifts)
        if all(other[ends] == tokens[ends] for other in others):
            return piece
    return text


def estimate_tokens(tokenizer: Any, text: str) -> float:
    """Counts a text's tokens. Beyond some ten thousand words, it extrapolates from the start."""
    start = text[:_COUNTED_CHARACTERS]
    return len(encode(tokenizer, start)) * (len(text) / len(start))


def encode(tokenizer: Any, text: str) -> list[int]:
    # Without a length, the tokenizer would warn that the model cannot take so many tokens.
    return tokenizer.encode(text, add_special_tokens=False, truncation=True, max_length=2**31 - 1)


def _long_pieces(
    tokenizer: Any, text: str, kept: int, side: str
) -> Iterator[tuple[str, list[int]]]:
    """Yields ever longer pieces that have tokens to spare, while that is cheaper than the whole."""
    needed = kept + _SPARE_TOKENS
    size = _CHARACTERS_PER_TOKEN * needed
    most = max(_SEARCHED_CHARACTERS, 8 * size)
    while 2 * size < len(text):
        if size > most:
            raise VLLMValidationError(
                f"The text has {len(text)} characters, and {size // 2} of them at its "
                f"{'end' if side == 'left' else 'start'} are not enough to find {kept} tokens. "
                "Shorten it, or take out its long runs of blanks or of one repeated string."
            )
        piece = _piece(text, size, side)
        if len(tokens := encode(tokenizer, piece)) >= needed:
            yield piece, tokens
        size *= 2


def _piece(text: str, size: int, side: str) -> str:
    """Returns `size` characters of the text, dropping the rest on the truncated `side`."""
    return text[-size:] if side == "left" else text[:size]
