"""The tokens with which a transcript begins, and those that tell the time."""

from dataclasses import dataclass
from typing import Any, Self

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


@dataclass(frozen=True)
class Vocabulary:
    """Whisper's token ranges: text, the end and other special tokens, then the timestamps.

    A fine-tune may add more text after those.
    """

    end: int
    timestamps: range
    """One for each 20 ms from 0 to 30 s."""
    size: int

    @classmethod
    def of(cls, model: Any) -> Self:
        """Reads the ranges from vLLM's `ModelConfig`."""
        size, usual = model.hf_config.vocab_size, model.hf_config.vocab_size - _TIMESTAMPS - 1
        first = model.try_get_generation_config().get("no_timestamps_token_id", usual) + 1
        return cls(model.hf_config.eos_token_id, range(first, first + _TIMESTAMPS), size)

    def is_text(self, token: int) -> bool:
        return 0 <= token < self.end or self.timestamps.stop <= token < self.size
