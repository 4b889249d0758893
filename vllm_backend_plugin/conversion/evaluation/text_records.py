"""Reads passages and chats, one at a time, from JSON Lines or a JSON array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, Field, ValidationError, model_validator

from vllm_backend_errors import RefusalError

Chat = list[dict[str, str]]
"""The turns of a chat, each with a `role` and a `content`."""
Record = str | Chat

MOST_RECORD_CHARACTERS = 64 << 20

_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")  # files that were joined keep their BOMs
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def _under(*keys: str, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(*keys), **options)


class _Passage(BaseModel):
    text: str

    def record(self) -> Record:
        return self.text


class _Turn(BaseModel):
    role: str = _under("role", "from")
    content: str | list[_Passage] | None = _under("content", "value", default=None)
    tool_calls: Any = _under("tool_calls", "function_call", default=None)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise RefusalError('the turn has no "content"')
        return self

    def said(self) -> str:
        content = self.content or ""
        return content if isinstance(content, str) else "\n".join(part.text for part in content)


class _Messages(BaseModel):
    turns: list[_Turn] = Field(alias="messages")

    def record(self) -> Record:
        return [
            {"role": _SHAREGPT_ROLES.get(turn.role, turn.role), "content": turn.said()}
            for turn in self.turns
        ]


class _ShareGpt(_Messages):
    turns: list[_Turn] = Field(alias="conversations")
    system: str | None = None

    def record(self) -> Record:
        return [*_turns(system=self.system), *super().record()]


class _Alpaca(BaseModel):
    system: str | None = None
    instruction: str
    input: str | None = _under("input", "context", default=None)
    output: str = _under("output", "response")

    def record(self) -> Record:
        asked = "\n\n".join(filter(None, [self.instruction, self.input]))
        return _turns(system=self.system, user=asked, assistant=self.output)


def _turns(**said: str | None) -> Chat:
    return [{"role": role, "content": content} for role, content in said.items() if content]


# The first of these keys that a record has decides its form.
_FORMS: dict[str, type[_Messages | _Passage | _Alpaca]] = {
    "messages": _Messages,
    "text": _Passage,
    "conversations": _ShareGpt,
    "instruction": _Alpaca,
}


def json_records(path: Path, blocks: Iterator[str]) -> Iterator[Record]:
    """Takes from `blocks`, the file's text, only as much as the next record needs."""
    for line, source, value in _json_values(path, blocks):
        keys = [key for key in _FORMS if isinstance(value, dict) and value.get(key) is not None]
        if not keys:
            raise _refusal(path, line, f"It has no value under any of {', '.join(_FORMS)}")
        try:
            yield _FORMS[keys[0]].model_validate_json(source).record()
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "the record"
            cause = fault["msg"].removeprefix("Value error, ")
            raise _refusal(path, line, f"In {place}: {cause}") from None


def _json_values(path: Path, blocks: Iterator[str]) -> Iterator[tuple[int, str, Any]]:
    """Yields the first line, the source and the value of each item, in an array or not."""
    decode = json.JSONDecoder().raw_decode
    text, start, line = "", 0, 1
    while True:
        gap = _BETWEEN_RECORDS.match(text, start)
        assert gap  # it may be empty
        start, line = gap.end(), line + gap[0].count("\n")
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            # No token spans two lines, so only a fault on the last may be mended by what follows.
            if "\n" not in text[error.pos :] and (more := _more(path, line, text[start:], blocks)):
                text, start = more, 0
                continue
            if start == len(text):
                return
            line_of_fault = line + text.count("\n", start, error.pos)
            cause = f"Invalid JSON ({error.msg.removesuffix(' at')} on line {line_of_fault})"
            raise _refusal(path, line, cause) from None
        yield line, text[start:end], value
        start, line = end, line + text.count("\n", start, end)


def _more(path: Path, line: int, unfinished: str, blocks: Iterator[str]) -> str | None:
    """Doubles an unfinished record, so that a long one is parsed only a few times over."""
    if len(unfinished) >= MOST_RECORD_CHARACTERS:
        raise RefusalError(
            f"{path}, line {line}: The record is longer than {MOST_RECORD_CHARACTERS:,} "
            "characters. Split it."
        )
    parts, length = [unfinished], len(unfinished)
    for block in blocks:
        parts.append(block)
        length += len(block)
        if length >= min(2 * len(unfinished), MOST_RECORD_CHARACTERS):
            break
    return "".join(parts) if length > len(unfinished) else None


def _refusal(path: Path, line: int, cause: str) -> RefusalError:
    return RefusalError(
        f'{path}, line {line}: {cause}. A record must be {{"text": "..."}}, '
        '{"messages": [{"role": "...", "content": "..."}]}, or in ShareGPT\'s or Alpaca\'s form.'
    )
