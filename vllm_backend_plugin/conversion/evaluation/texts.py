"""Reads the start of a text that models are calibrated or measured on: plain, or JSON records."""

import io
import json
import math
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.conversion.evaluation.text_records import Chat, Record, json_records

_BLOCK_CHARACTERS = 1 << 16
_MOST_CHARACTERS_A_TOKEN = 64
_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class Text:
    path: Path
    records: list[Record]

    @classmethod
    def read(
        cls, path: Path, keep_blank_lines: bool = False, most_tokens: float = math.inf
    ) -> Self:
        """Reads and checks only as much of the file as `most_tokens` could span."""
        records: list[Record] = []
        wanted = most_tokens * _MOST_CHARACTERS_A_TOKEN
        with closing(_blocks(path)) as rest:
            first = next(rest, "")
            blocks = chain([first], rest)
            found: Iterable[Record]
            if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(first):
                found = json_records(path, blocks)
            else:
                found = [_passage(blocks, wanted, keep_blank_lines)]
            for record in found:
                if characters := len(_without_roles(record).strip()):
                    records.append(record)
                    wanted -= max(characters, _MOST_CHARACTERS_A_TOKEN)
                if wanted <= 0:
                    break
        if not records:
            raise RefusalError(f"{path} holds no text. Give a file with a few pages in it.")
        return cls(path, records)

    def windows(self, tokenizer: Any, length: int, most_tokens: int) -> list[list[int]]:
        """Tokenizes up to `most_tokens` into windows of up to `length`, each within one record."""
        windows = []
        for record in self.records:
            if most_tokens == 0:
                break
            tokens = self._tokenize(record, tokenizer, most_tokens * _MOST_CHARACTERS_A_TOKEN)
            # A model that expects a beginning-of-text token does badly without one.
            first = tokens[:1] if tokens[:1] == [tokenizer.bos_token_id] and length > 1 else []
            for start in range(len(first), len(tokens), length - len(first)):
                if most_tokens:
                    window = first + tokens[start : start + length]
                    windows.append(window[: min(length, most_tokens)])
                    most_tokens -= len(windows[-1])
        return windows

    def _tokenize(self, record: Record, tokenizer: Any, most_characters: int) -> list[int]:
        if isinstance(record, str) or not getattr(tokenizer, "chat_template", None):
            return tokenizer.encode(_without_roles(record)[:most_characters])
        chat = self._templated(record, tokenizer)
        return tokenizer.encode(chat[:most_characters], add_special_tokens=False)

    def _templated(self, chat: Chat, tokenizer: Any) -> str:
        try:
            return tokenizer.apply_chat_template(chat, tokenize=False)
        except TemplateError as error:
            raise RefusalError(
                f"The model's chat template refuses a chat in {self.path}: {error}. "
                "Change its roles, or give plain text."
            ) from None


def _without_roles(record: Record) -> str:
    return record if isinstance(record, str) else "\n\n".join(turn["content"] for turn in record)


def _blocks(path: Path) -> Generator[str, None, None]:
    remedy = "Give plain text or JSON, saved as UTF-8."
    try:
        data = path.open("rb")
    except OSError as error:
        raise RefusalError(f"Cannot read {path}: {error.strerror}. {remedy}") from None
    with data, io.TextIOWrapper(data, json.detect_encoding(data.peek())) as file:
        try:
            while block := file.read(_BLOCK_CHARACTERS):
                if "\0" in block:
                    raise RefusalError(f"{path} is not text: it holds NUL characters. {remedy}")
                yield block
        except UnicodeDecodeError as error:
            raise RefusalError(f"{path} is not Unicode text ({error.reason}). {remedy}") from None


def _passage(blocks: Iterator[str], characters: float, keep_blank_lines: bool) -> str:
    taken = []
    while characters > 0 and (block := next(blocks, "")):
        taken.append(block)
        characters -= len(block)
    text = "".join(taken)
    if keep_blank_lines:
        return text
    return "\n".join(line.rstrip() for line in text.split("\n") if line.strip())
