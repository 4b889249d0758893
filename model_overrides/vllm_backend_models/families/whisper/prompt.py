"""The tokens with which a transcript begins."""

from typing import Any

ENGLISH = "<|en|><|transcribe|>"
_ENGLISH_VOCABULARY = 51_864


def knows_only_english(config: Any) -> bool:
    """Recognizes the `.en` models, whose configs differ only in the size of the vocabulary."""
    return config.model_type == "whisper" and config.vocab_size == _ENGLISH_VOCABULARY


def english_opening(config: Any) -> str:
    return f"<|startoftranscript|>{'' if knows_only_english(config) else ENGLISH}<|notimestamps|>"
