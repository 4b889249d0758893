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
from tempfile import TemporaryDirectory
from typing import Any

import psutil

LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
NO_DRAFTS = ["--additional-config", '{"speculation": false}']
"""For figures that must not depend on how much a text repeats itself."""
TIMEOUT_SECONDS = 1200
_COMPLETIONS = "/v1/completions"

_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path
    tmpdir: Path

    def get(self, path: str) -> str:
        with _without_proxy.open(self.url + path, timeout=5) as response:
            return response.read().decode()

    def complete(self, **request: Any) -> dict[str, Any]:
        return self.post(_COMPLETIONS, **request)

    def post(self, path: str, **request: Any) -> dict[str, Any]:
        with self.open(request, path) as response:
            return json.load(response)

    def token_times(self, **request: Any) -> Iterator[float]:
        """When each piece of a greedy stream arrives."""
        options = {"stream": True, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        with self.open(request | options) as response:
            yield from (time.perf_counter() for line in response if line.startswith(b"data: {"))

    def open(self, request: dict[str, Any], path: str = _COMPLETIONS) -> Any:
        body, headers = json.dumps(request).encode(), {"Content-Type": "application/json"}
        post = urllib.request.Request(self.url + path, body, headers)
        return _without_proxy.open(post, timeout=TIMEOUT_SECONDS)

    def metric(self, name: str) -> float:
        lines = self.get("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{name}{{"))

    def leftovers_after_sigterm(self) -> list[str]:
        """The processes, shared-memory files and temporary files that outlive it."""
        processes = self.processes()
        mapped = {each.path for process in processes for each in process.memory_maps()}
        self.process.terminate()
        self.process.wait(timeout=30)
        _, alive = psutil.wait_procs(processes[1:], timeout=10)
        running = [str(each) for each in alive if each.status() != psutil.STATUS_ZOMBIE]
        shared = [p for p in mapped if p.startswith("/dev/shm/") and Path(p).exists()]
        return [*running, *shared, *map(str, self.tmpdir.iterdir())]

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
    tmpdir = TemporaryDirectory(ignore_cleanup_errors=True)
    inherited = {**os.environ, **LOCAL_ONLY, "TMPDIR": tmpdir.name}
    inherited.pop("TORCHINDUCTOR_CACHE_DIR", None)  # torch sets it, to a folder in our own $TMPDIR
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*wrapper, vllm, "serve", *arguments, "--host", "127.0.0.1", "--port", str(port)],
            env={**inherited, **(environment or {})},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield Server(f"http://127.0.0.1:{port}", process, log, Path(tmpdir.name))
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        tmpdir.cleanup()
