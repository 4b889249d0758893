"""Reads passages and chats, one at a time, from JSON Lines or a JSON array."""

from collections.abc import Iterator
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Any, Self

import ijson
from pydantic import AliasChoices, BaseModel, Field, ValidationError, model_validator

from vllm_backend_errors import RefusalError

Chat = list[dict[str, str]]
"""The turns of a chat, each with a `role` and a `content`."""
Record = str | Chat

MOST_RECORD_CHARACTERS = 64 << 20

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def _aliased(*keys: str, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(*keys), **options)


class _Passage(BaseModel):
    text: str

    def record(self) -> Record:
        return self.text


class _Turn(BaseModel):
    role: str = _aliased("role", "from")
    content: str | list[_Passage] | None = _aliased("content", "value", default=None)
    tool_calls: Any = _aliased("tool_calls", "function_call", default=None)

    @model_validator(mode="after")
    def _require_content(self) -> Self:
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
    input: str | None = _aliased("input", "context", default=None)
    output: str = _aliased("output", "response")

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
    """Yields a file's records, reading from its text `blocks` only as far as each needs."""
    line, record_characters = 1, 0

    def pieces() -> Iterator[bytes]:
        """Feeds the parser a line at a time, so that an error can name its line."""
        nonlocal line, record_characters
        for piece in chain.from_iterable(map(StringIO, blocks)):
            if (record_characters := record_characters + len(piece)) > MOST_RECORD_CHARACTERS:
                raise RefusalError(
                    f"{path}, line {line}: The record is longer than {MOST_RECORD_CHARACTERS:,} "
                    "characters. Split it."
                )
            # Joined files keep their BOMs. The parser would take an empty piece for the end.
            yield piece.removeprefix("\ufeff").encode() or b" "
            line += piece.endswith("\n")

    events = ijson.parse(ijson.from_iter(pieces()), multiple_values=True)
    # Without an outer array's brackets, its items are like the values of JSON Lines.
    records = (("", kind, value) for place, kind, value in events if place or "array" not in kind)
    try:
        for value in ijson.items(records, ""):
            record_characters = 0
            keys = [key for key in _FORMS if isinstance(value, dict) and value.get(key) is not None]
            if not keys:
                raise _refusal(path, line, f"It has no value under any of {', '.join(_FORMS)}")
            yield _FORMS[keys[0]].model_validate(value).record()
    except (ijson.JSONError, UnicodeDecodeError) as error:
        raise _refusal(path, line, f"Invalid JSON ({str(error).splitlines()[0]})") from None
    except ValidationError as error:
        fault = error.errors()[0]
        place, cause = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        raise _refusal(path, line, f"In {place}: {cause}") from None


def _refusal(path: Path, line: int, cause: str) -> RefusalError:
    return RefusalError(
        f'{path}, line {line}: {cause}. A record must be {{"text": "..."}}, '
        '{"messages": [{"role": "...", "content": "..."}]}, or in ShareGPT\'s or Alpaca\'s form.'
    )
