"""Times `vllm serve` over HTTP, in turns with llama.cpp's own benchmark programs."""

import argparse
import json
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from server import Server, serve
from vllm_backend_plugin.host import thread_count


@dataclass(frozen=True)
class Work:
    name: str
    prompt: int
    output: int
    requests: int = 1

    @property
    def tokens(self) -> int:
        return self.requests * (self.prompt + self.output)


WORK = (
    Work("Decode, 128 tokens", prompt=0, output=128),
    Work("Prefill, 512 tokens", prompt=512, output=0),
    Work("16 at once, 128 in and 128 out", prompt=128, output=128, requests=16),
)


def time_server(server: Server, work: Work) -> float:
    """Tokens a second, from the first request's start to the last one's end."""

    def request(_: int) -> None:
        # Fresh tokens, which no prefix cache has seen. A request needs one in and one out.
        prompt = random.choices(range(100, 30_000), k=max(work.prompt, 1))
        output = max(work.output, 1)
        answer = server.complete(prompt=prompt, max_tokens=output, temperature=0, ignore_eos=True)
        if answer["usage"]["completion_tokens"] != output:
            raise RuntimeError(f"Asked for {output} tokens, and got {answer['usage']}.")

    with ThreadPoolExecutor(work.requests) as clients:
        start = time.perf_counter()
        list(clients.map(request, range(work.requests)))
        return work.tokens / (time.perf_counter() - start)


def time_llama_cpp(programs: Path, gguf: Path, threads: int, work: Work) -> float:
    def run(program: str, options: str) -> str:
        command = [str(programs / program), "-m", str(gguf), "-t", str(threads), *options.split()]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    if work.requests == 1:
        report = run("llama-bench", f"-fa 1 -p {work.prompt} -n {work.output} -r 1 -o json")
        return json.loads(report)[0]["avg_ts"]
    sizes = f"-c {work.tokens} -npp {work.prompt} -ntg {work.output} -npl {work.requests}"
    report = run("llama-batched-bench", f"-fa on -tb {threads} {sizes} --output-format jsonl")
    return next(json.loads(line)["speed"] for line in report.splitlines() if line.startswith("{"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama-bench")
    parser.add_argument("--gguf", type=Path, required=True, help="the same model, for llama.cpp")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--float", action="store_true", help="serve without quantization")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for needed in (
        args.llama_cpp / "llama-bench",
        args.llama_cpp / "llama-batched-bench",
        args.gguf,
    ):
        if not needed.is_file():
            parser.error(f"{needed} does not exist")

    threads = thread_count()
    flags = [] if args.float else ["--quantization", "smoothquant"]
    rates: dict[Work, list[tuple[float, float]]] = {work: [] for work in WORK}
    with (
        tempfile.TemporaryDirectory() as scratch,
        serve([args.model, *flags], Path(scratch, "server.log")) as server,
    ):
        time_server(server, Work("Warm-up", prompt=512, output=8))
        for turn in range(1, args.rounds + 1):
            for work in WORK:
                ours = time_server(server, work)
                theirs = time_llama_cpp(args.llama_cpp, args.gguf, threads, work)
                rates[work].append((ours, theirs))
                print(f"Round {turn}. {work.name}: {ours:.1f} against {theirs:.1f}", flush=True)
            if turn == 1:
                memory = server.memory()

    print(f"\nTokens a second on {threads} threads; medians of {args.rounds} rounds.\n")
    print("| Work | Plugin | llama.cpp | Ratio | Range of the ratio |\n|---|---|---|---|---|")
    for work, pairs in rates.items():
        ours, theirs = map(median, zip(*pairs, strict=True))
        ratios = [mine / peer for mine, peer in pairs]
        print(
            f"| {work.name} | {ours:.1f} | {theirs:.1f} | {median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} |"
        )
    print(f"\nAfter the first round the server held {memory / 2**30:.2f} GiB (PSS).")


if __name__ == "__main__":
    main()
