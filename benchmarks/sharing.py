"""Times a chat server and an embedding server on the same cores: each alone, and both at once."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from server import Server, serve
from timing import print_heading, print_row
from work import fresh_tokens

Client = Callable[[], object]
EMBEDDING_CLIENTS = 2


def chat(server: Server) -> None:
    server.complete(prompt=fresh_tokens(8), max_tokens=32, temperature=1, ignore_eos=True)


def embed(server: Server) -> None:
    server.post("/v1/embeddings", input=[fresh_tokens(100) for _ in range(16)])


def rates(groups: list[list[Client]], seconds: float) -> list[float]:
    """Each group's requests a second. One that is cut by the end counts by its share of time."""
    end = time.perf_counter() + seconds

    def keep_asking(client: Client) -> float:
        done = 0.0
        while (start := time.perf_counter()) < end:
            client()
            done += min(1, (end - start) / (time.perf_counter() - start))
        return done / seconds

    with ThreadPoolExecutor(sum(map(len, groups))) as pool:
        running = [[pool.submit(keep_asking, each) for each in group] for group in groups]
        return [sum(each.result() for each in group) for group in running]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--streams", type=int, nargs="+", default=[1, 8])
    add("--seconds", type=float, default=8)
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    with (
        TemporaryDirectory() as logs,
        serve([args.model, "--quantization=smoothquant"], Path(logs, "chat")) as chatter,
        serve([args.embedder, "--quantization=smoothquant"], Path(logs, "embed")) as embedder,
    ):
        print_heading("Streams", "Chat keeps", "Embedding keeps", "Together", "Lowest", "Highest")
        for streams in args.streams:
            groups: list[list[Client]] = [[partial(chat, chatter)] * streams]
            groups.append([partial(embed, embedder)] * EMBEDDING_CLIENTS)
            rates(groups, 1)
            kept = []
            for _ in range(args.rounds):
                alone = [rates([group], args.seconds)[0] for group in groups]
                together = rates(groups, args.seconds)
                kept.append([both / own for both, own in zip(together, alone, strict=True)])
            sums = list(map(sum, kept))
            shares = *map(median, zip(*kept, strict=True)), median(sums), min(sums), max(sums)
            print_row(streams, *(f"{share:.0%}" for share in shares))


if __name__ == "__main__":
    main()
