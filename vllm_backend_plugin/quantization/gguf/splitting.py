"""How each byte-level tokenizer cuts text into words. A GGUF file holds only a name for that."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces of the one before it."""
    prefers_whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    composes_unicode: bool = False


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS, _SIGNS = r"\p{N}", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_SPACES}"


def _by_letters(number: str) -> str:
    return rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|{number}|{_SIGNS}[\r\n]*|\s*[\r\n]+|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"


_NAMES = {
    "gpt-2": Splitting((_GPT2,)),
    "smollm starcoder refact": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3": Splitting((_by_letters(_DIGITS),), True, adds_bos=True),
    "dbrx smaug-bpe": Splitting((_by_letters(_DIGITS),)),
    "qwen2 deepseek-r1-qwen": Splitting((_by_letters(_DIGIT),), composes_unicode=True),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), True, adds_bos=True),
    "gpt-4o": Splitting((_by_case(_DIGITS, f"(?i:{_ENDINGS})?"),), True),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}
