"""Measures the README's figures against the fastest peer, and writes their table and chart."""

import argparse
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import cpuinfo

import chart
import encoders
import peers
from llama_server import LlamaServer, drafting_flags
from server import NO_DRAFTS, Server, serve
from speculation import NGRAM_SETTINGS
from speculation_work import WORKLOADS, run
from speed import WARM_UP
from vllm_backend_ops.registry import load_backend
from vllm_backend_plugin.system.host import thread_count
from work import WORK, Work, time_server

ROOT = Path(__file__).resolve().parents[1]
OURS, EMBEDDER = "Our 4 bits", "sentence-transformers/all-MiniLM-L6-v2"
CLOSE_ENOUGH = 0.8
"""A peer stays in after the first round if it had this share of the fastest one's rate."""
TABLE = re.compile(r"(?s)(?<=<!-- headline -->\n).*(?=<!-- /headline -->)")

Engines = Mapping[str, Callable[[], float]]
"""Each does the work once, and returns its rate."""


@dataclass(frozen=True)
class Figure:
    work: str
    weights: str
    rates: list[float]
    peer: str
    peers_rates: list[float]

    @property
    def ratios(self) -> list[float]:
        return [a / b for a, b in zip(self.rates, self.peers_rates, strict=True)]


def race(work: str, engines: Engines, rivals: dict[str, list[str]], rounds: int) -> list[Figure]:
    """Times the engines in turns. `rivals` has the peers of each of ours."""
    rates: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for name in [*rivals, *sorted(set().union(*rivals.values()))]:
            rates[name].append(engines[name]())
            print(f"{work}. {name}: {rates[name][-1]:.1f}", flush=True)
        for ours, names in rivals.items():
            least = CLOSE_ENOUGH * max(rates[name][0] for name in names)
            rivals[ours] = [name for name in names if rates[name][0] >= least]
    # The machine's speed drifts between rounds, so the fastest peer is the one that we lead least.
    figures = (
        [Figure(work, ours, rates[ours], name, rates[name]) for name in names]
        for ours, names in rivals.items()
    )
    return [min(each, key=lambda figure: median(figure.ratios)) for each in figures]


def warm_rate(server: Server, work: Work) -> float:
    time_server(server, WARM_UP)  # The peers' programs warm up each time too.
    return time_server(server, work)


def without_drafts(
    args: argparse.Namespace, others: dict[str, peers.Peer], logs: Path
) -> Iterator[Figure]:
    """Our own 4 bits meet every peer, and each GGUF file meets the peers that run it."""
    models, rivals = {OURS: args.ours}, {OURS: list(others)}
    for name, peer in others.items():
        if isinstance(peer, peers.LlamaCpp):
            models[peer.weights] = [str(peer.file)]
            rivals.setdefault(peer.weights, []).append(name)
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(serve([*model, *NO_DRAFTS], logs / name))
            for name, model in models.items()
        }
        for key in "decode", "prefill", "long-prefill", "batch":
            work = WORK[key]
            engines = {name: partial(warm_rate, each, work) for name, each in servers.items()}
            engines |= {name: partial(x.time, work, thread_count()) for name, x in others.items()}
            ours = rivals if key in ("decode", "prefill") else [OURS]
            yield from race(work.name, engines, {x: rivals[x] for x in ours}, args.rounds)


def editing(args: argparse.Namespace, peer: peers.LlamaCpp, logs: Path) -> list[Figure]:
    work = WORKLOADS["editing"]

    def our_rate(server: Server) -> float:
        return run(server, work, prompts, temperature=0).rate

    def peers_rate(setting: str) -> float:
        program, flags = peer.programs / "llama-server", drafting_flags(setting)
        # A new one each turn, since some of its drafters would replay earlier answers.
        with LlamaServer(program, peer.file, flags, thread_count()).serve(1) as server:
            return our_rate(server)

    drafters = {f"{peer.name}, {each}": partial(peers_rate, each) for each in NGRAM_SETTINGS}
    with serve(args.ours, logs / "own") as own, serve([str(peer.file)], logs / "file") as file:
        prompts, servers = work.prompts(own), {OURS: own, peer.weights: file}
        engines = {name: partial(our_rate, each) for name, each in servers.items()} | drafters
        return race(work.title, engines, {name: list(drafters) for name in servers}, args.rounds)


def embedding(args: argparse.Namespace, logs: Path) -> list[Figure]:
    passages = encoders.passages_of(ROOT / "tests/support/held_out.txt", 256)

    def rate(engine: encoders.Engine) -> float:
        engine(passages[:32], False)
        start = perf_counter()
        engine(passages, False)
        return len(passages) / (perf_counter() - start)

    others = encoders.peers_of(EMBEDDER, args.onnx, reranks=False)
    with serve([EMBEDDER, "--quantization=smoothquant"], logs / "embedder") as server:
        every: dict[str, encoders.Engine] = {"Our int8": partial(encoders.served, server), **others}
        engines = {name: partial(rate, each) for name, each in every.items()}
        return race("Embedding with MiniLM", engines, {"Our int8": list(others)}, args.rounds)


def describe_cpu() -> str:
    cpu = cpuinfo.get_cpu_info()
    name = f"{cpu.get('brand_raw', cpu['arch'])}, family {cpu.get('family', 'unknown')}"
    return f"{thread_count()} cores of {name}, with `{load_backend().device.description}`"


def table(figures: list[Figure]) -> str:
    rows = [["Work", "Weights", "Rate", "Fastest peer", "Its rate", "Ratio", "Range"], ["---"] * 7]
    for each in figures:
        own, theirs = (f"{median(rates):.1f}" for rates in (each.rates, each.peers_rates))
        ratio, ratios = median(each.ratios), each.ratios
        verdict = f"**{ratio:.2f}**" + (", a loss" if ratio < 1 else "")
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append([each.work, each.weights, own, each.peer, theirs, verdict, spread])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers.add_arguments(parser)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="that of the peers' files")
    add("--onnx", type=Path, help="MiniLM's file for ONNX Runtime, which must be installed")
    add("--rounds", type=int, default=3)
    add("--page", type=Path, default=ROOT / "README.md", help="whose headline table to rewrite")
    add("--chart", type=Path, default=ROOT / "docs/headline.svg")
    args = parser.parse_args()
    args.ours = [args.model, "--quantization=smoothquant_w4a8"]
    others = peers.chosen(parser, args)
    llama_cpp = next((each for each in others.values() if type(each) is peers.LlamaCpp), None)
    if not llama_cpp or not (llama_cpp.programs / "llama-server").is_file():
        parser.error("--llama-cpp must name a folder that has llama-server too")
    if args.rounds < 1 or not TABLE.search(args.page.read_text()):
        parser.error("--rounds must be at least 1, and --page must have the headline markers")

    with TemporaryDirectory() as scratch:
        figures = embedding(args, logs := Path(scratch))
        figures[:0] = [*without_drafts(args, others, logs), *editing(args, llama_cpp, logs)]
    title = f"{Path(args.model).name} on {describe_cpu()}"
    text = f"{title}. Rates are tokens or passages a second, in {args.rounds} rounds.\n\n"
    print(text := text + table(figures))
    args.page.write_text(TABLE.sub(lambda _: text, args.page.read_text()))
    ratios = {f"{each.work}: {each.weights}": each.ratios for each in figures}
    chart.draw_ratios(args.chart, title.replace("`", ""), ratios)


if __name__ == "__main__":
    main()
