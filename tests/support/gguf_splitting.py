"""Texts that tell llama.cpp's pre-tokenizers apart, and a vocabulary in which each cut shows."""

from support.gguf_models import FIXTURES, fixture, rewritten

RECORDED = FIXTURES / "splittings.json"
# These need neither the case of letters beyond ASCII nor composed accents, which llama.cpp lacks.
TEXTS = [
    "The fox doesn't jump; I'LL say it's 1234567, 12345 or 3.14 (and so on)... a'tititi  7",
    "def f(x):\n\tif x>=10:\r\n    return a/b;\n/usr `a`+$b ~c|d\n\n\n   ",
    "привет, мир! 你好，世界。ok漢字Abcこんにちは…“안녕ㄅㄆ” مرحبا، न। 🦙 ?",  # noqa: RUF001
]
CASES_AND_MARKS = "camelCase HTTPServer नमस्ते"
WHOLE_WORD = "zq"
"""A token that no merge gives."""
ALL_TEXTS = [*TEXTS, CASES_AND_MARKS, WHOLE_WORD]


def with_splitting(out, vocabulary, name):
    """Writes a model that has this vocabulary, and names this pre-tokenizer."""
    settings = {
        "pre": name,
        "tokens": vocabulary["tokens"],
        "merges": vocabulary["merges"],
        "token_type": [3] * 3 + [1] * (len(vocabulary["tokens"]) - 3),
        "add_bos_token": None,
    }
    return rewritten(fixture("llama"), out, {f"tokenizer.ggml.{x}": settings[x] for x in settings})
