"""Command-line arguments that several commands share."""

import argparse

MODEL_HELP = "a folder, a GGUF file, or a name on the hub"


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
