"""The pre-tokenizers of byte-level BPE, by the name that a GGUF file gives in their place."""

import re
from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    """Regular expressions, each of which splits the pieces of the one before it."""
    prefers_whole_words: bool = False
    """BPE's `ignore_merges`: a word that is in the vocabulary is always one token."""
    adds_bos: bool = False
    composes_unicode: bool = False


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS, _SIGNS = r"\p{N}", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_SPACES}"
_ANY_ENDING = f"(?i:{_ENDINGS})"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
"""Groups of three digits, counted from the number's end."""


def _words(words: str, number: str, signs: str = rf"{_SIGNS}[\r\n]*") -> str:
    return rf"{words}|{number}|{signs}|\s*[\r\n]+|{_SPACES}"


def _by_letters(number: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return _words(f"{_ANY_ENDING}|{_LEAD}[{letters}]+", number, signs)


def _character_class(code_points: str) -> str:
    """Builds a regex character class from hexadecimal code points and ranges."""
    return "[" + re.sub(r"(\w+) ?", r"\\x{\1}", code_points) + "]"


def _cased_words(ending: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    """Matches words that end where a capital follows a small letter."""
    words = f"{_LEAD}{upper}*{lower}+|{_LEAD}{upper}+{lower}*"
    return f"(?:{words})(?:{ending})?" if ending else words


def _by_case(number: str, ending: str = "") -> str:
    return _words(_cased_words(ending), number, rf"{_SIGNS}[\r\n/]*")


# DeepSeek-V2's tokenizer lists the letters that have a case. No Unicode class is quite the same.
_CASED = _character_class(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 "
    "388-38A 38C 38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA "
    "1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 "
    "1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB "
    "1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D "
    "212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 "
    "A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A "
    "FF41-FF5A 10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF "
    "1E900-1E943"
)
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_V2_SIGNS = _character_class("21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3000-3002")
_DEEPSEEK_V3_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    rf"|\s*[\r\n]+|{_SPACES}"
)

_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_YOUTU_SCRIPTS = "+|".join(
    _character_class(code_points)
    for code_points in (
        "AC00-D7A3 3131-318E",
        "FF01 2026 201C 201D 2018 2019 2014 FF1A FF1B FF0C 3001-303F FE30-FE4F",
        "3105-312F",
    )
)
_BLOOM_SIGNS = r"(\s|.,!?)" + "\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c"
_BLOOM = f" ?[^{_BLOOM_SIGNS}]+"
_KIMI_LETTERS = (rf"[{letters}&&\P{{Han}}]" for letters in (_UPPER, _LOWER))
_KIMI_WORDS = _cased_words(_ANY_ENDING, *_KIMI_LETTERS)
_LLAMA3, _QWEN2, _GPT4O = _by_letters(_DIGITS), _by_letters(_DIGIT), _by_case(_DIGITS, _ANY_ENDING)

_NAMES = {
    "gpt-2 phi-2 mpt olmo gigachat a.x-4.0 mellum trillion granite-docling": Splitting((_GPT2,)),
    "roberta-bpe modern-bert jina-v1-en jina-v2-de jina-v2-es jina-v2-code": Splitting((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b mellum2": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0 jina-v5-nano": Splitting(
        (_LLAMA3,), True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_LLAMA3,)),
    "glm4 glm5": Splitting((_LLAMA3,), True),
    "minicpm5": Splitting((_DIGITS, _by_letters(f"{_DIGIT}+")), True),
    "qwen2 deepseek-r1-qwen": Splitting((_QWEN2,), composes_unicode=True),
    "hunyuan kormo f2llmv2 megrez solar-open stablelm2": Splitting((_QWEN2,)),
    "qwen35": Splitting((_by_letters(_DIGIT, r"\p{L}\p{M}"),), composes_unicode=True),
    "seed-coder": Splitting((_words(rf"{_ANY_ENDING}|{_LEAD}\p{{L}}+", _DIGIT, _SIGNS),)),
    "ufakzeka": Splitting((_words(rf"{_LEAD}\p{{L}}+", _DIGIT),)),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), True, adds_bos=True),
    "tekken-num3": Splitting((_by_case(_THOUSANDS),), True, adds_bos=True),
    "gpt-4o granite-embed-multi-97m": Splitting((_GPT4O,), True),
    "llama4 kanana2": Splitting((_GPT4O,)),
    "youtu": Splitting((f"{_YOUTU_SCRIPTS}+|{_HAN_AND_KANA}", _by_case(_DIGIT, _ANY_ENDING)), True),
    "kimi-k2": Splitting((_words(rf"\p{{Han}}+|{_KIMI_WORDS}", _DIGITS),)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-llm": Splitting(
        (r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_DEEPSEEK_V2_SIGNS}+", r"\s+$", _CJK, f"{_DIGIT}+")
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting((_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3_WORDS)),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _DIGIT)),
    "superbpe": Splitting((f"{_DIGIT}+", _THOUSANDS)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, f"{_DIGIT}+", "[0-9]{3}")),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}
