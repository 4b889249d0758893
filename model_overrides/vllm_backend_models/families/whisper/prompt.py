"""The tokens with which a transcript begins, and those that tell the time."""

from typing import Any

ENGLISH = "<|en|><|transcribe|>"
WORDS_TO_TIME = "words_to_time"
"""The extra argument in which a request brings a transcript, as a list of tokens for each word."""
SECONDS_PER_TIMESTAMP = 0.02
_ENGLISH_VOCABULARY, _TIMESTAMPS = 51_864, 1501


def knows_only_english(config: Any) -> bool:
    """Recognizes the `.en` models, whose configs differ only in the size of the vocabulary."""
    return config.model_type == "whisper" and config.vocab_size == _ENGLISH_VOCABULARY


def english_opening(config: Any) -> str:
    return f"<|startoftranscript|>{'' if knows_only_english(config) else ENGLISH}<|notimestamps|>"


def first_timestamp(config: Any) -> int:
    """Returns the token of 0 s. The vocabulary ends with one for each 20 ms from there to 30 s."""
    return config.vocab_size - _TIMESTAMPS
