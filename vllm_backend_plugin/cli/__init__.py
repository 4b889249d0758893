"""The `vllm-backend` command. vLLM is slow to import, so that waits until the input is checked."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from pydantic import ValidationError

from vllm_backend_plugin.cli import cache, evaluate, quantize


def main() -> int:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the engine's ops can be observed
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    return run(sys.argv[1:])


def run(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="vllm-backend")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"quantize": quantize, "eval": evaluate, "cache": cache}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(arguments)

    try:
        args.run(args)
    except ValidationError as error:  # vLLM's configs wrap the cause in a dump of their fields
        return _fail(" ".join(e["msg"].removeprefix("Value error, ") for e in error.errors()))
    except (ValueError, OSError, RuntimeError) as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 1
