"""What the commands share."""

import argparse

from pydantic import ValidationError

EXPECTED_ERRORS = ValueError, OSError, RuntimeError


def cause_of(error: Exception) -> str:
    if isinstance(
        error, ValidationError
    ):  # vLLM's configs wrap the cause in a dump of their fields
        return " ".join(each["msg"].removeprefix("Value error, ") for each in error.errors())
    return str(error)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as in `vllm serve`")
    group.add_argument(
        "--dtype", default="auto", choices=["auto", "bfloat16", "float16", "float32"]
    )
    group.add_argument("--revision")
    group.add_argument("--trust-remote-code", action="store_true")


def in_mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
