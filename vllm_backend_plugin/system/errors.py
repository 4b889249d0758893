"""Tells a refusal, which users get as one message, from a fault that keeps its traceback.

It also brings the cause of a failed start from a child process to the one that the user started.
"""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.util import get_temp_dir
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from pydantic import ValidationError

from vllm_backend_errors import RefusalError

_CAUSES = "_VBP_START_CAUSES"  # It names the file of causes to the children, forked or spawned.


class Cause(NamedTuple):
    is_refusal: bool
    message: str


def is_shown_briefly(error: BaseException | None) -> bool:
    """Tells whether to omit the traceback, as for a refusal unless vLLM logs at DEBUG."""
    debugging = logging.getLogger("vllm").isEnabledFor(logging.DEBUG)
    return isinstance(error, RefusalError) and not debugging


def describe_fields(error: ValidationError) -> str:
    """Names each field that is wrong, without pydantic's dump of all the others."""
    faults = ((each["loc"], each["msg"].removeprefix("Value error, ")) for each in error.errors())
    return " ".join(f"{field[0]}: {fault}" if field else fault for field, fault in faults)


@contextmanager
def causes_from_children() -> Iterator[None]:
    """Replaces an error with the refusal that a child reported. Another cause becomes its note."""
    outer = os.environ.get(_CAUSES)
    with NamedTemporaryFile(dir=get_temp_dir()) as file:
        os.environ[_CAUSES] = file.name
        try:
            yield
        except Exception as error:
            if (cause := first_cause()) and cause.is_refusal:
                raise RefusalError(cause.message) from None
            if cause:
                error.add_note(f"The cause, whose traceback is above: {cause.message}")
            raise
        finally:
            stop_reporting()
            os.environ.update({_CAUSES: outer} if outer else {})


def report_to_parent(error: BaseException) -> None:
    """Sends an error to the starting parent, unless reporting has stopped or the start is over."""
    refused = isinstance(error, RefusalError)
    line = json.dumps(Cause(refused, str(error) if refused else f"{type(error).__name__}: {error}"))
    with suppress(OSError):
        file = os.open(os.environ.get(_CAUSES, ""), os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
        os.write(file, f"{line}\n".encode())
        os.close(file)


def stop_reporting() -> None:
    os.environ.pop(_CAUSES, None)


def first_cause() -> Cause | None:
    """Returns the first error of this start. Later ones follow from it."""
    with suppress(OSError, IndexError):
        return Cause(*json.loads(Path(os.environ.get(_CAUSES, "")).read_text().splitlines()[0]))
    return None


def start_is_refused() -> bool:
    """Tells a child that its parent will show the cause, so that it need say nothing."""
    cause = first_cause()
    return cause is not None and cause.is_refusal and is_shown_briefly(RefusalError())
