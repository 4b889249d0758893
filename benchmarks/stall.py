"""How long a running stream waits between tokens while many prompts arrive at once."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from server import NO_DRAFTS, serve
from work import Work, fresh_tokens, time_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `vllm serve`.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    args, flags = parser.parse_known_args()
    burst = Work("burst", prompt=args.prompt_tokens, output=4, requests=64)
    with (
        TemporaryDirectory() as folder,
        serve([args.model, *NO_DRAFTS, *flags], Path(folder, "log")) as server,
        ThreadPoolExecutor(1) as background,
    ):
        stream = server.token_times(prompt=fresh_tokens(8), max_tokens=4000)
        stamps = [next(stream)]
        arrivals = background.submit(time_server, server, burst)
        while not arrivals.done():
            stamps.append(next(stream))
        waits = [later - earlier for earlier, later in pairwise(stamps)]
        print(f"It waited at most {max(waits):.2f} s, and usually {median(waits):.2f} s, ", end="")
        print(f"while the prompts were served at {arrivals.result():.0f} tokens a second.")


if __name__ == "__main__":
    main()
