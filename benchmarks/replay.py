"""Splits a replayed decode step into its kinds of kernel, beside the machine's limits."""

import argparse
import os
import re
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from server import LOCAL_ONLY

os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0")  # before vLLM is imported

import torch
from vllm import LLM, SamplingParams

from limits import Limits
from vllm_backend_ops import _native
from work import fresh_tokens

STEPS_A_ROUND = 4
REPLAY, OUTSIDE = "The whole replay", "Python, outside the replay"

Figures = Counter[str]
"""The `calls`, `bytes`, `seconds`, `waiting` and the least seconds for `reads` and `products`."""


class Call(NamedTuple):
    kind: str
    bytes: int
    products: int
    product_type: str
    elapsed: float
    busy: float


def profile_replays(profiles: list[Any]) -> None:
    """From now on, each replay adds its calls to the list, and the seconds that that took."""

    def replay(graph: Any) -> None:
        start = time.perf_counter()
        profiles.append((graph.profile(), time.perf_counter() - start))

    _native.Graph.replay = replay


def one_round(llm: LLM, rows: int, context: int, limits: Limits) -> dict[str, Figures]:
    """Returns the figures of a mean step, by kind of kernel."""
    engine, kinds = llm.llm_engine, defaultdict[str, Any](Counter)
    # After the prompts, the first decode may record its graph.
    params = SamplingParams(max_tokens=STEPS_A_ROUND + 2, temperature=0, ignore_eos=True)
    for _ in range(rows):
        engine.add_request(str(time.time_ns()), {"prompt_token_ids": fresh_tokens(context)}, params)
    engine.step(), engine.step()
    profiles: list[Any] = []
    profile_replays(profiles)
    start = time.perf_counter()
    while engine.has_unfinished_requests():
        engine.step()
    outside = time.perf_counter() - start - sum(seconds for _, seconds in profiles)
    if len(profiles) != STEPS_A_ROUND:
        raise SystemExit("This model's steps are not replayed. Choose one on the fused decoder.")
    rates = limits.measure()
    for call in (Call(*each) for calls, _ in profiles for each in calls):
        figures = {
            "calls": 1,
            "bytes": call.bytes,
            "seconds": call.elapsed,
            "waiting": call.elapsed - call.busy / torch.get_num_threads(),
            "reads": call.bytes / rates["bytes"],
            "products": call.products / rates[call.product_type],
        }
        for kind in (re.sub(r"vbp::|Call", "", call.kind), REPLAY):
            kinds[kind].update({name: each / STEPS_A_ROUND for name, each in figures.items()})
    kinds[OUTSIDE]["seconds"] = outside / STEPS_A_ROUND
    return kinds


def report_kernels(rounds: list[dict[str, Figures]]) -> None:
    print("| Kernel | Calls | Milliseconds | Of which waiting | MB | Of the read rate |")
    print("|---|---|---|---|---|---|")
    for kind in sorted(rounds[0], key=lambda each: -rounds[0][each]["seconds"]):
        own = [each[kind] for each in rounds]
        seconds, waiting, size = (
            median(f[k] for f in own) for k in ("seconds", "waiting", "bytes")
        )
        share = median(each["reads"] / each["seconds"] for each in own)
        cells = f"{own[0]['calls']:.0f} | {1e3 * seconds:.2f} | {1e3 * waiting:.2f}"
        print(f"| {kind} | {cells} | " + (f"{size / 1e6:.0f} | {share:.0%} |" if size else "| |"))


def report_rows(results: dict[int, list[dict[str, Figures]]]) -> None:
    print("| Rows | Replay, ms | Reads, ms | Products, ms | Replay over the longer of those |")
    print("|---|---|---|---|---|")
    for rows, rounds in results.items():
        own = [each[REPLAY] for each in rounds]
        times = (1e3 * median(f[k] for f in own) for k in ("seconds", "reads", "products"))
        ratio = median(each["seconds"] / max(each["reads"], each["products"]) for each in own)
        print(f"| {rows} | {' | '.join(f'{each:.1f}' for each in times)} | {ratio:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16], help="requests")
    parser.add_argument("--context", type=int, default=16, help="the tokens of each prompt")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    llm = LLM(
        args.model,
        quantization=args.quantization,
        kv_cache_memory_bytes=2 << 30,
        max_model_len=args.context + 2 * STEPS_A_ROUND,
        max_num_batched_tokens=max(args.rows) * (args.context + 2 * STEPS_A_ROUND),
        max_num_seqs=max(args.rows),
        enable_prefix_caching=False,
        additional_config={"speculation": False},
    )
    results = defaultdict[int, list[dict[str, Figures]]](list)
    with tempfile.TemporaryDirectory() as scratch:
        limits = Limits(Path(scratch), torch.get_num_threads())
        for _ in range(args.rounds):
            for rows in args.rows:
                results[rows].append(one_round(llm, rows, args.context, limits))
    print(f"\nOn {torch.get_num_threads()} threads, {limits.isa}; medians of {args.rounds}.")
    print(f"\nA step of {args.rows[0]}:\n")
    report_kernels(results[args.rows[0]])
    print()
    report_rows(results)


if __name__ == "__main__":
    main()
