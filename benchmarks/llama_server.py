"""llama.cpp's server on loopback, and its ways of drafting."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from server import Server, free_port

_NO_PROMPT_CACHE = "--no-cache-prompt --cache-ram 0 --ctx-checkpoints 0"


def drafting_flags(setting: str) -> list[str]:
    """Reads `none`, `ngram-cache`, `draft-mtp:DRAFTS`, or another n-gram `TYPE:MATCH:DRAFTS`."""
    kind, *sizes = setting.split(":")
    match kind, sizes:
        case "none" | "ngram-cache", []:
            options = ""
        case "draft-mtp", [drafts]:
            options = f"--spec-draft-n-max {int(drafts)}"
        case "ngram-simple" | "ngram-map-k" | "ngram-map-k4v", [matched, drafts]:
            options = f"--spec-{kind}-size-n {int(matched)} --spec-{kind}-size-m {int(drafts)}"
        case "ngram-mod", [matched, drafts]:
            options = f"--spec-{kind}-n-match {int(matched)} --spec-{kind}-n-max {int(drafts)}"
            options += f" --spec-{kind}-n-min 1"
        case _:
            raise ValueError(f"{setting} is not a way of drafting")
    return ["--spec-type", kind, *options.split()]


@dataclass(frozen=True)
class LlamaServer:
    program: Path
    file: Path
    flags: list[str]
    threads: int
    context: int = 1024
    """For each slot."""
    caches_prompts: bool = False

    @contextmanager
    def serve(self, slots: int) -> Iterator[Server]:
        port = free_port()
        options = f"--host 127.0.0.1 --port {port} --offline --no-webui"
        options += "" if self.caches_prompts else f" {_NO_PROMPT_CACHE}"
        options += f" --metrics -fa on -t {self.threads} -np {slots} -c {slots * self.context}"
        command = [str(self.program), "-m", str(self.file), *options.split(), *self.flags]
        with TemporaryDirectory() as scratch:
            log = Path(scratch, "log")
            with log.open("wb") as output:
                process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
            try:
                server = Server(f"http://127.0.0.1:{port}", process, log, Path(scratch))
                server.wait_until_ready()
                yield server
            finally:
                process.kill()
                process.wait()
