"""Times speculation, in turns with the same model without it, and with llama.cpp's drafting."""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import cycle
from llama_server import LlamaServer, drafting_flags
from server import NO_DRAFTS, serve
from speculation_work import WORKLOADS, Run, run
from timing import print_heading, print_row
from vllm_backend_plugin.system.host import thread_count

OFF = "Off"
NGRAM_SETTINGS = ["ngram-simple:3:3", "ngram-simple:3:7", "ngram-mod:3:11", "ngram-cache"]
"""Chosen by how many drafts the editing chats accept. A match of 3 tokens does best there.

The lengths give a step a multiple of 4 rows, which llama.cpp's Q4_0 kernel takes together.
"""
MTP_SETTINGS = ["draft-mtp:2", "draft-mtp:3", "draft-mtp:4"]

Results = dict[str, dict[str, list[Run]]]
"""Each round's run, by workload and then by engine."""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--draft", help="a small model, to time it as a draft too")
    add("--quantization", default="smoothquant_w4a8", help="not applied to a .gguf file")
    add(
        "--work", nargs="+", choices=WORKLOADS, default=["editing", "open", "open-16", "prefill"],
        help="the made-up ones need the model that made_up_head.py writes",
    )  # fmt: skip
    add("--llama-cpp", nargs=2, type=Path, metavar=("PROGRAM_FOLDER", "GGUF"))
    add(
        "--llama-drafting", nargs="+", metavar="SETTING",
        help=f"{drafting_flags.__doc__} The default is {' '.join(NGRAM_SETTINGS)}; "
        f"or with made-up work, {' '.join(MTP_SETTINGS)}",
    )  # fmt: skip
    add("--temperature", type=float, default=0)
    add("--rounds", type=int, default=3)
    return parser


def our_flags(args: argparse.Namespace) -> dict[str, list[str]]:
    methods = {OFF: NO_DRAFTS, "The default": []}
    if args.draft:
        draft = {"model": args.draft, "num_speculative_tokens": 7}
        methods["Draft model"] = ["--speculative-config", json.dumps(draft)]
    quantization = [] if args.model.endswith(".gguf") else ["--quantization", args.quantization]
    return {name: [args.model, *quantization, *flags] for name, flags in methods.items()}


def chosen_peers(args: argparse.Namespace) -> dict[str, LlamaServer]:
    if not args.llama_cpp:
        if args.llama_drafting:
            raise ValueError("--llama-drafting needs --llama-cpp")
        return {}
    programs, file = (path.absolute() for path in args.llama_cpp)
    program = programs / "llama-server"
    for needed in (program, file):
        if not needed.is_file():
            raise ValueError(f"{needed} does not exist")
    made_up = any(WORKLOADS[name].made_up for name in args.work)
    return {
        f"llama.cpp, {setting}": LlamaServer(program, file, drafting_flags(setting), thread_count())
        for setting in args.llama_drafting or (MTP_SETTINGS if made_up else NGRAM_SETTINGS)
    }


def measure(args: argparse.Namespace, peers: dict[str, LlamaServer]) -> Results:
    results: Results = {name: defaultdict(list) for name in args.work}

    def record(work: str, engine: str, result: Run) -> None:
        runs = results[work][engine]
        runs.append(result)
        print(
            f"Round {len(runs)}. {WORKLOADS[work].title}, {engine}: {result.rate:.1f}", flush=True
        )

    with TemporaryDirectory() as scratch, ExitStack() as stack:
        ours = {
            engine: stack.enter_context(serve(flags, Path(scratch, engine)))
            for engine, flags in our_flags(args).items()
        }
        for name in args.work * args.rounds:
            work = WORKLOADS[name]
            prompts = work.prompts(ours[OFF])
            for engine, server in ours.items():
                record(name, engine, run(server, work, prompts, args.temperature))
            for engine, peer in peers.items():
                # A new one each turn, since some of its drafters would replay earlier answers.
                with peer.serve(work.at_once) as server:
                    record(name, engine, run(server, work, prompts, args.temperature))
    return results


def median_rate(runs: list[Run]) -> float:
    return median(each.rate for each in runs)


def print_rates(results: Results) -> None:
    print_heading("Work", "Engine", "Tokens a second", "Drafts", "Accepted")
    for name, engines in results.items():
        for engine, runs in engines.items():
            drafted = sum(each.drafted for each in runs)
            share = f"{sum(each.accepted for each in runs) / drafted:.0%}" if drafted else ""
            print_row(WORKLOADS[name].title, engine, f"{median_rate(runs):.1f}", drafted, share)


def print_ratios(results: Results, methods: list[str], peers: list[str]) -> None:
    """Compares each method with no speculation, and with the fastest peer, round by round."""
    print_heading("Work", "Speculation", "Against", "Ratio", "Lowest", "Highest")
    for name, engines in results.items():
        fastest = sorted(peers, key=lambda peer: median_rate(engines[peer]))[-1:]
        for method, baseline in product(methods, [OFF, *fastest]):
            rounds = zip(engines[method], engines[baseline], strict=True)
            ratios = [ours.rate / theirs.rate for ours, theirs in rounds]
            figures = (f"{pick(ratios):.2f}" for pick in (median, min, max))
            print_row(WORKLOADS[name].title, method, baseline, *figures)


def faults(results: Results, methods: list[str]) -> Iterator[str]:
    for name, engines in results.items():
        work, plain = WORKLOADS[name], [each.answers for each in engines[OFF]]
        for method in methods:
            if [each.answers for each in engines[method]] != plain:
                yield f"{work.title}, {method}: the tokens differed from those without speculation."
        # Off its cycle the model repeats itself, which would flatter prompt lookup.
        if work.made_up and not all(map(cycle.is_followed_by, chain.from_iterable(plain))):
            yield f"{work.title}: the model left its cycle, so these figures do not count."


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    try:
        peers = chosen_peers(args)
    except ValueError as error:
        parser.error(str(error))
    results, methods = measure(args, peers), [name for name in our_flags(args) if name != OFF]
    print_rates(results)
    print_ratios(results, methods, list(peers))
    found = list(faults(results, methods))
    print("", *found or ["Speculation changed none of our tokens."], sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
