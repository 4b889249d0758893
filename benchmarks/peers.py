"""Other engines, each timed inside its own process, with no server in the way."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from work import Work, fresh_tokens


def _run(*command: object) -> str:
    quiet = {"OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true"}
    arguments = list(map(str, command))
    done = subprocess.run(arguments, env=os.environ | quiet, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-3000:]}")
    return done.stdout


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    gguf: Path
    name = "llama.cpp"

    def needs(self) -> list[Path]:
        return [self.programs / "llama-bench", self.programs / "llama-batched-bench", self.gguf]

    def time(self, work: Work, threads: int) -> float:
        def run(program: str, options: str) -> str:
            return _run(self.programs / program, "-m", self.gguf, "-t", threads, *options.split())

        if work.requests == 1:
            sizes = f"-d {work.context} -p {work.prompt} -n {work.output}"
            # Its warm-up repeats the whole prompt; a long one is its own warm-up.
            warm_up = "--no-warmup" if work.prompt > 1024 else ""
            return json.loads(run("llama-bench", f"-fa 1 {sizes} {warm_up} -r 1 -o json"))[0][
                "avg_ts"
            ]
        sizes = f"-c {work.tokens} -npp {work.prompt} -ntg {work.output} -npl {work.requests}"
        options = f"-fa on -tb {threads} {sizes} --output-format jsonl"
        report = run("llama-batched-bench", options)
        return next(json.loads(line)["speed"] for line in report.splitlines() if line[:1] == "{")


@dataclass(frozen=True)
class OpenVino:
    python: Path
    model: Path
    name = "OpenVINO"

    def needs(self) -> list[Path]:
        return [self.python, self.model / "openvino_model.xml"]

    def time(self, work: Work, threads: int) -> float:
        prompts = [fresh_tokens(work.context + max(work.prompt, 1)) for _ in range(work.requests)]
        job = json.dumps([str(self.model), threads, prompts, max(work.output, 1)])
        seconds = json.loads(_run(self.python, Path(__file__).with_name("time_openvino.py"), job))
        return work.tokens / seconds["after first token" if work.context else "all"]
