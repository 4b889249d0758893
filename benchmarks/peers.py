"""Other engines, each run inside its own process, with no server in the way."""

import argparse
import json
import os
import re
import subprocess
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from work import Work, fresh_tokens

_HERE = Path(__file__).resolve().parent


def _run(*command: object, lines: str = "") -> subprocess.CompletedProcess[bytes]:
    quiet = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true"}
    with TemporaryDirectory() as folder:  # Some leave a log where they run.
        done = subprocess.run(
            [*map(str, command)], input=lines.encode(), env=quiet, cwd=folder, capture_output=True
        )
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-3000:].decode(errors='replace')}")
    return done


class _Named:
    engine: str
    file: Path

    @property
    def weights(self) -> str:
        return self.file.name.removesuffix(".gguf")

    @property
    def name(self) -> str:
        return f"{self.engine} {self.weights}"


@dataclass(frozen=True)
class LlamaCpp(_Named):
    programs: Path
    """The `build/bin` folder of its source tree."""
    file: Path
    engine = "llama.cpp"
    _library, _for_batches = "libllama.so", ""

    def needs(self) -> list[Path]:
        programs = (self.programs / name for name in ("llama-bench", "llama-batched-bench"))
        return [*programs, self.programs / self._library, self.file]

    def time(self, work: Work, threads: int) -> float:
        def run(program: str, options: str) -> subprocess.CompletedProcess[bytes]:
            command = self.programs / program, "-m", self.file, "-t", threads
            return _run(*command, *options.split())

        if work.requests == 1:
            report = run("llama-bench", f"-fa 1 {self._options_for_one(work)} -r 1 -o json").stdout
            return json.loads(report[report.index(b"[\n") :])[0]["avg_ts"]
        sizes = f"-c {work.tokens} -npp {work.prompt} -ntg {work.output} -npl {work.requests}"
        done = run("llama-batched-bench", f"-fa on -tb {threads} {sizes} {self._for_batches}")
        # Either stream may have the table, whose last cell is the rate over all tokens.
        return float(re.findall(rb"([\d.]+) \|$", done.stderr + done.stdout, re.MULTILINE)[-1])

    def _options_for_one(self, work: Work) -> str:
        # Its warm-up repeats the whole prompt; a long one is its own warm-up.
        warm_up = "--no-warmup" if work.prompt > 1024 else ""
        return f"-d {work.context} -p {work.prompt} -n {work.output} {warm_up}"

    def logits(self, windows: list[list[int]], threads: int) -> list[np.ndarray]:
        tree, library = self.programs.parents[1], self.programs / self._library
        headers = [f"-I{tree / folder}" for folder in ("include", "ggml/include")]
        with TemporaryDirectory() as folder:
            program, source = Path(folder, "logits"), _HERE / "llama_logits.cpp"
            linking = library, f"-Wl,-rpath,{library.parent}"
            _run(os.environ.get("CXX", "c++"), "-o", program, *headers, source, *linking)
            lines = "".join(" ".join(map(str, each)) + "\n" for each in windows)
            output = bytearray(_run(program, self.file, threads, lines=lines).stdout)
        ends = np.cumsum([len(each) for each in windows])
        return np.split(np.frombuffer(output, np.float32).reshape(ends[-1], -1), ends[:-1])


class IkLlamaCpp(LlamaCpp):
    engine = "ik_llama.cpp"
    _library, _repacks = "../src/libllama.so", 0

    def _options_for_one(self, work: Work) -> str:
        if work.context:
            return f"-rtr {self._repacks} -p 0 -n 0 -gp {work.context},{work.output}"
        return f"-rtr {self._repacks} -p {work.prompt} -n {work.output}"


class RepackingIkLlamaCpp(IkLlamaCpp):
    """Repacking the weights makes some work faster, and some three times as slow."""

    engine = "ik_llama.cpp -rtr"
    _repacks, _for_batches = 1, "-rtr"


@dataclass(frozen=True)
class OpenVino(_Named):
    python: Path
    file: Path
    engine = "OpenVINO"

    def needs(self) -> list[Path]:
        return [self.python, self.file / "openvino_model.xml"]

    def time(self, work: Work, threads: int) -> float:
        prompts = [fresh_tokens(work.context + max(work.prompt, 1)) for _ in range(work.requests)]
        job = json.dumps([str(self.file), threads, prompts, max(work.output, 1)])
        seconds = json.loads(_run(self.python, _HERE / "time_openvino.py", job).stdout)
        return work.tokens / seconds["after first token" if work.context else "all"]


Peer = LlamaCpp | OpenVino
_FLAGS: dict[str, tuple[list[type[Peer]], str]] = {
    "--llama-cpp": ([LlamaCpp], "PROGRAM_FOLDER GGUF"),
    "--ik-llama-cpp": ([IkLlamaCpp, RepackingIkLlamaCpp], "PROGRAM_FOLDER GGUF"),
    "--openvino": ([OpenVino], "PYTHON MODEL_FOLDER"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, (_, names) in _FLAGS.items():
        first, later = names.split()
        parser.add_argument(
            flag, type=Path, nargs="+", metavar=(names, later), dest=flag, default=[],
            action="append", help=f"{first} runs each {later}; may be repeated",
        )  # fmt: skip


def chosen(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, Peer]:
    """Returns each peer on each of its files, by the name that reports give it."""
    peers: dict[str, Peer] = {}
    for flag, (kinds, names) in _FLAGS.items():
        for runner, *files in vars(args)[flag]:
            if not files:
                parser.error(f"{flag} takes {names}")
            for file, kind in product(files, kinds):
                peer = kind(runner.absolute(), file.absolute())
                peers[peer.name + (f" ({runner})" if peer.name in peers else "")] = peer
    for needed in (path for peer in peers.values() for path in peer.needs()):
        if not needed.is_file():
            parser.error(f"{needed} does not exist")
    return peers
