"""Opens GGUF files, and turns file system errors into refusals."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from vllm_backend_errors import RefusalError


@contextmanager
def refusing_unreadable(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefusalError(
            f"{error.filename or path} cannot be read: {error.strerror or error}. Check the path "
            "and its permissions."
        ) from None


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    with refusing_unreadable(path), path.open("rb") as file:
        yield file
