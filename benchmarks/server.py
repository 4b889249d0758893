"""A `vllm serve` on loopback, for as long as a `with` block lasts."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
TIMEOUT_SECONDS = 1200

_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def get(self, path: str) -> str:
        with _without_proxy.open(self.url + path, timeout=5) as response:
            return response.read().decode()

    def complete(self, **request: Any) -> dict[str, Any]:
        post = urllib.request.Request(
            f"{self.url}/v1/completions",
            json.dumps(request).encode(),
            {"Content-Type": "application/json"},
        )
        with _without_proxy.open(post, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def memory(self) -> int:
        """Proportional set size, over all its processes."""
        return sum(process.memory_full_info().pss for process in self.processes())

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                self.get("/health")
                return
            time.sleep(0.2)
        raise RuntimeError(f"The server did not start:\n{self.log.read_text()[-6000:]}")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serve(
    arguments: Sequence[str], log: Path, environment: Mapping[str, str] | None = None
) -> Iterator[Server]:
    with launch(arguments, log, environment) as server:
        server.wait_until_ready()
        yield server


@contextmanager
def launch(
    arguments: Sequence[str],
    log: Path,
    environment: Mapping[str, str] | None = None,
    wrapper: Sequence[str] = (),
) -> Iterator[Server]:
    """`serve`, without waiting. `wrapper` is a command that runs its arguments."""
    port = free_port()
    vllm = Path(sys.executable).with_name("vllm")
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*wrapper, vllm, "serve", *arguments, "--host", "127.0.0.1", "--port", str(port)],
            env={**os.environ, **LOCAL_ONLY, **(environment or {})},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield Server(f"http://127.0.0.1:{port}", process, log)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
