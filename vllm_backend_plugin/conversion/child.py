"""Runs a conversion in a child process, so that all its memory is freed when it ends."""

import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.system.errors import is_shown_briefly
from vllm_backend_plugin.system.foreign_checks import as_refusal
from vllm_backend_plugin.system.garbage import collect_rarely

if TYPE_CHECKING:
    from vllm_backend_plugin.conversion.source import Source


def convert_in_child(source: "Source", folder: Path, **recipe: int) -> None:
    # The child is one worker on its own, however the server is split.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("VLLM_PP_", "VLLM_DP_"))
    }
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    environment.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    reading, writing = os.pipe()
    job = json.dumps([asdict(source), str(folder), recipe, writing])
    command = [sys.executable, "-P", "-m", __name__, job]
    with (
        open(reading) as refusals,  # noqa: PTH123
        subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, pass_fds=[writing]
        ) as child,
    ):
        os.close(writing)
        try:
            refusal, status = refusals.read(), child.wait()
        except BaseException:
            child.kill()  # or it would write on, in a folder that is being removed
            child.wait()
            raise
    if status == -signal.SIGINT:  # an event loop holds our own copy of the signal back
        raise KeyboardInterrupt
    if status:
        raise RefusalError(f"Quantizing {source.model} failed. {refusal or _explain(status)}")


def _explain(status: int) -> str:
    if status > 0:
        return "The cause is printed above. To serve it in float, leave out --quantization."
    if status == -signal.SIGKILL:
        return (
            "It was killed, which Linux does when memory runs out. Run `vllm-backend quantize` on "
            "a larger host, and serve its result."
        )
    return f"It was ended by {signal.Signals(-status).name}."


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    os._exit(1)


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent tidies up, and tells the user
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    collect_rarely()  # until vLLM registers the plugin
    arguments, destination, recipe, refusals = json.loads(sys.argv[1])
    os.set_inheritable(refusals, False)
    try:
        from vllm_backend_plugin.conversion.convert import convert
        from vllm_backend_plugin.conversion.recipe import Recipe
        from vllm_backend_plugin.conversion.source import Source

        convert(Source(**arguments), Path(destination), Recipe(**recipe))
    except Exception as error:
        if not is_shown_briefly(cause := as_refusal(error)):
            raise
        os.write(refusals, str(cause).encode())
        sys.exit(1)


if __name__ == "__main__":
    _main()
