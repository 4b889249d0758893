"""Windows of tokens that come with an image or a sound."""

from typing import Any


class MediaWindow(list[int]):
    """It is scored by its tokens like any other window, but the engine is given `prompt`."""

    def __init__(self, tokens: list[int], prompt: dict[str, Any]) -> None:
        super().__init__(tokens)
        self.prompt = prompt


def prompt_of(window: list[int]) -> dict[str, Any]:
    return window.prompt if isinstance(window, MediaWindow) else {"prompt_token_ids": window}
