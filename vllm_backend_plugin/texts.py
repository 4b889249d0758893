"""Reads the texts that models are calibrated and measured on: plain, or JSON Lines."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

MOST_BYTES = 64 << 20
_MOST_CHARACTERS_A_TOKEN = 64


class _Passage(BaseModel):
    text: str


class _Turn(BaseModel):
    role: str
    content: str | list[_Passage] | None = None  # a turn that only calls a tool has none


class _Chat(BaseModel):
    messages: list[_Turn] = Field(min_length=1)


_RECORD: TypeAdapter[_Passage | _Chat] = TypeAdapter(_Chat | _Passage)


@dataclass(frozen=True)
class Text:
    path: Path
    records: list[_Passage | _Chat]

    @classmethod
    def read(cls, path: Path, keep_blank_lines: bool = False) -> Self:
        content = _decode(path)
        lines = {n: line for n, line in enumerate(content.split("\n"), start=1) if line.strip()}
        records: list[_Passage | _Chat]
        if path.suffix.lower() in (".json", ".jsonl") or re.match(r'\s*\{\s*"', content):
            records = [_parse(path, number, line) for number, line in lines.items()]
        else:
            tidied = "\n".join(line.rstrip() for line in lines.values())
            records = [_Passage(text=content if keep_blank_lines else tidied)]
        records = [each for each in records if isinstance(each, _Chat) or each.text.strip()]
        if not records:
            raise ValueError(f"{path} holds no text. Give a file with a few pages in it.")
        return cls(path, records)

    def windows(self, tokenizer: Any, length: int, most_tokens: int) -> list[list[int]]:
        """The first `most_tokens`, in pieces of up to `length` that never join two records."""
        windows = []
        for record in self.records:
            if most_tokens == 0:
                break
            tokens = self._tokenize(record, tokenizer, most_tokens)
            # A model that expects a beginning-of-text token does badly without one.
            first = tokens[:1] if tokens[:1] == [tokenizer.bos_token_id] and length > 1 else []
            for start in range(len(first), len(tokens), length - len(first)):
                if most_tokens:
                    windows.append(
                        (first + tokens[start : start + length])[: min(length, most_tokens)]
                    )
                    most_tokens -= len(windows[-1])
        return windows

    def _tokenize(self, record: _Passage | _Chat, tokenizer: Any, needed: int) -> list[int]:
        if isinstance(record, _Passage):
            return tokenizer.encode(record.text[: needed * _MOST_CHARACTERS_A_TOKEN])
        turns = [{"role": turn.role, "content": _said(turn)} for turn in record.messages]
        if not getattr(tokenizer, "chat_template", None):
            return tokenizer.encode("\n\n".join(turn["content"] for turn in turns))
        try:
            chat = tokenizer.apply_chat_template(turns, tokenize=False)
        except TemplateError as error:
            raise ValueError(
                f"The model's chat template refuses a chat in {self.path}: {error}. "
                "Change its roles, or give plain text."
            ) from None
        return tokenizer.encode(chat, add_special_tokens=False)


def _said(turn: _Turn) -> str:
    content = turn.content or ""
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _decode(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"{path} is larger than {MOST_BYTES >> 20} MiB. Give a part of it.")
    try:
        content = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None
    return re.sub("\r\n?", "\n", content)


def _parse(path: Path, number: int, line: str) -> _Passage | _Chat:
    try:
        return _RECORD.validate_json(line)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"] if fault["type"] == "json_invalid" else "It has another form"
        raise ValueError(
            f'{path}, line {number}: {cause}. Each line must be {{"text": "..."}} or '
            '{"messages": [{"role": "...", "content": "..."}]}.'
        ) from None
