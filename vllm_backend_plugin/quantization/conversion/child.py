"""Runs a conversion in a process of its own, so that the float model's memory goes with it."""

import json
import os
import subprocess
import sys
import threading
from dataclasses import asdict
from pathlib import Path

from vllm_backend_plugin.quantization.conversion.source import Source


def convert_in_child(source: Source, folder: Path, tensor_parallel_size: int) -> None:
    # The child is one worker on its own, however the server is split.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("VLLM_PP_", "VLLM_DP_"))
    }
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    environment.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    job = json.dumps([asdict(source), str(folder), tensor_parallel_size])
    command = [sys.executable, "-P", "-m", __name__, job]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as child:
        status = child.wait()
    if status:
        cause = "the cause is printed above" if status > 0 else "it may have run out of memory"
        raise RuntimeError(
            f"Quantizing {source.model} failed with status {status}; {cause}. "
            "To serve it in float, leave out --quantization."
        )


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from vllm_backend_plugin.quantization.conversion.convert import convert
    from vllm_backend_plugin.quantization.conversion.recipe import Recipe

    arguments, destination, ranks = json.loads(sys.argv[1])
    convert(Source(**arguments), Path(destination), Recipe(ranks=ranks))
