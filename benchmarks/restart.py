"""Times a long prompt's first token: from cold, and after a restart from the cache on disk."""

import argparse
import json
import os
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from server import serve
from timing import speed_up
from work import fresh_tokens

COLD = "From cold, with no cache on disk"


def first_token(flags: list[str], log: Path, prompt: list[int]) -> float:
    with serve(flags, log) as server:
        server.complete(prompt="Hello", max_tokens=4)
        start = time.perf_counter()
        server.complete(prompt=prompt, max_tokens=1)
        return time.perf_counter() - start


def drop_from_memory(folder: Path) -> None:
    for file in folder.glob("*/*"):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", default="smoothquant_w4a8")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    plain, seconds = [args.model, "--quantization", args.quantization], defaultdict(list)
    for _ in range(args.rounds):
        with TemporaryDirectory() as scratch:
            folder, log, prompt = (
                Path(scratch, "kv"),
                Path(scratch, "log"),
                fresh_tokens(args.tokens),
            )
            kept = [*plain, "--additional-config", json.dumps({"prefix_cache_dir": str(folder)})]
            seconds[COLD].append(first_token(plain, log, prompt))
            seconds["From cold, with it"].append(first_token(kept, log, prompt))
            seconds["After a restart"].append(first_token(kept, log, prompt))
            drop_from_memory(folder)
            seconds["With its files no longer in memory"].append(first_token(kept, log, prompt))
    print("| The first token | Seconds | Speed-up |\n|---|---|---|")
    for case, own in seconds.items():
        print(f"| {case} | {median(own):.2f} | {speed_up(own, seconds[COLD])} |")


if __name__ == "__main__":
    main()
