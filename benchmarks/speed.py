"""Times `vllm serve` over HTTP, in turns with other engines and with the machine's limits."""

import argparse
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, median

from transformers import AutoConfig

import chart
import peers
from limits import Limits, best_rate
from server import NO_DRAFTS, Server, serve
from timing import speed_up
from vllm_backend_plugin.system.host import thread_count
from work import WORK, Work, time_server

# The value of --quantization, and the bits of a linear's weight.
FORMATS = {"int8": ("smoothquant", 8), "4-bit": ("smoothquant_w4a8", 4.25), "float": (None, 16)}
FORMATS[INT8_CACHE := "int8-cache"] = FORMATS["int8"]
WARM_UP = Work("Warm-up", prompt=128, output=8)

Rates = dict[Work, dict[str, list[float]]]


def parse() -> tuple[argparse.Namespace, dict[str, peers.Peer]]:
    parser = argparse.ArgumentParser(description=__doc__)
    peers.add_arguments(parser)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--checkpoints", type=Path, nargs="+", default=[], help="of it, to serve as they are")
    add("--formats", nargs="*", choices=FORMATS, default=["int8"], help="ratios are the first's")
    add("--work", nargs="+", choices=WORK, default=["decode", "prefill", "batch"])
    add("--rounds", type=int, default=5)
    add("--texts", type=Path, nargs="+", default=[], help="on which to measure the KL too")
    add("--chart", type=Path, help="an SVG file to write, of speed against KL")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.chart and (args.checkpoints or not args.texts):
        parser.error("--chart needs --texts, and takes no --checkpoints")
    if missing := [text for text in args.texts if not text.is_file()]:
        parser.error(f"{missing[0]} does not exist")
    return args, peers.chosen(parser, args)


def report(rates: Rates, shares: Rates) -> None:
    """Each rate is followed by the ratio of the first engine's to it."""
    print(f"| Engine | {' | '.join(work.name for work in rates)} |\n|---{'|---' * len(rates)}|")
    first, *_ = names = list(next(iter(rates.values())))
    for name in names:
        cells = []
        for work, engines in rates.items():
            notes = [f"{median(engines[name]):.1f}"]
            if name in shares[work]:
                notes.append(f"{median(shares[work][name]):.0%} of the limit")
            if name != first:
                notes.append(speed_up(engines[name], engines[first]))
            cells.append("; ".join(notes))
        print(f"| {name} | {' | '.join(cells)} |")


def time_all(args: argparse.Namespace, others: dict[str, peers.Peer]) -> Rates:
    threads, config = thread_count(), AutoConfig.from_pretrained(args.model)
    rates: Rates = {WORK[name]: defaultdict(list) for name in args.work}
    shares: Rates = {work: {} for work in rates}
    measured, memory = [], {}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        servers: dict[str, tuple[Server, float | None]] = {}
        for index, path in enumerate(args.checkpoints):
            server = stack.enter_context(serve([str(path), *NO_DRAFTS], Path(scratch, str(index))))
            servers[f"Plugin {path.name.removesuffix('.gguf')}"] = server, None
        for own in args.formats:
            method, own_bits = FORMATS[own]
            flags = ["--quantization", method] if method else []
            flags += ["--kv-cache-dtype", "int8_per_token_head"] if own == INT8_CACHE else []
            server = stack.enter_context(
                serve([args.model, *NO_DRAFTS, *flags], Path(scratch, own))
            )
            servers[f"Plugin {own}"] = server, None if own == INT8_CACHE else own_bits
        limits = Limits(Path(scratch), threads)
        for turn in range(1, args.rounds + 1):
            for work, engines in rates.items():
                measured.append(limits.measure())
                for name, (server, bits) in servers.items():
                    time_server(server, WARM_UP)  # The peers' programs warm up each time too.
                    engines[name].append(rate := time_server(server, work))
                    if bits and config.model_type == "llama":  # The limit knows no other shape.
                        best = best_rate(work, config, bits, measured[-1])
                        shares[work].setdefault(name, []).append(rate / best)
                for name, peer in others.items():
                    engines[name].append(peer.time(work, threads))
                latest = ", ".join(f"{name} {each[-1]:.1f}" for name, each in engines.items())
                print(f"Round {turn}. {work.name}: {latest}", flush=True)
            # Several servers would share the libraries' pages, and seem smaller.
            if turn == 1 and len(servers) == 1:
                memory = {name: server.memory() for name, (server, _) in servers.items()}

    print(f"\nTokens a second on {threads} threads, {limits.isa}; medians of {args.rounds}.\n")
    report(rates, shares)
    read, int8, floats = (median(m[k] for m in measured) / 1e9 for k in ("bytes", "int8", "float"))
    print(f"\nLimits: {read:.0f} GB/s; {int8:.0f} G int8 or {floats:.0f} G float multiply-adds/s.")
    for name, size in memory.items():
        print(f"After the first round, the server of {name} held {size / 2**30:.2f} GiB (PSS).")
    return rates


def main() -> None:
    args, others = parse()
    rates = time_all(args, others)
    if not args.texts:
        return
    import accuracy  # It sets variables that the servers must not inherit.

    ours = {f"Plugin {own}": FORMATS[own][0] for own in args.formats if own != INT8_CACHE}
    results = accuracy.compare(args.model, args.texts, {**ours, **others})
    if args.chart:
        medians = {w.name: {name: median(r) for name, r in e.items()} for w, e in rates.items()}
        kl = {name: fmean(each.mean_kl for each in own) for name, own in results.items()}
        chart.draw(args.chart, Path(args.model).name, medians, kl)


if __name__ == "__main__":
    main()
