"""The `vllm-backend` command. vLLM is slow to import, so that waits until the input is checked."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.cli import cache, conformance, doctor, evaluate, quantize
from vllm_backend_plugin.system.foreign_checks import as_refusal
from vllm_backend_plugin.system.garbage import collect_rarely

_COMMANDS = {
    "doctor": doctor,
    "quantize": quantize,
    "eval": evaluate,
    "cache": cache,
    "conformance": conformance,
}


def main() -> int:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the engine's ops can be observed
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    collect_rarely()  # until vLLM registers the plugin
    return run(sys.argv[1:])


def run(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="vllm-backend")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(arguments)

    try:
        return args.run(args) or 0
    except Exception as error:
        if not isinstance(cause := as_refusal(error), RefusalError):
            raise
        print(f"error: {cause}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
