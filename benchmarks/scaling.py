"""Times each way to split a model on two cores, in turns with one worker that has both."""

import argparse
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from transformers import AutoConfig

from hosts import Host, on_two_hosts
from hybrids import write_checkpoint
from server import NO_DRAFTS, Server, serve
from step_model import CHUNK_TOKENS, Machine, Shape, Split, fitted, rate
from timing import speed_up
from work import WORK, Work, time_server

ONE, APART = "One worker", "Two ranks on two hosts"
DECODE, PREFILL, BATCH = (WORK[name] for name in ("decode", "prefill", "batch"))
CROWD = Work("32 at once", prompt=128, output=128, requests=32)
WARM_UP = Work("Warm-up", prompt=16, output=4, requests=2)
SPLITS = {
    ONE: (Split(), (DECODE, PREFILL, BATCH, CROWD)),
    "Two ranks": (Split(ranks=2), (DECODE, PREFILL, BATCH)),
    "Two stages": (Split(stages=2), (DECODE, PREFILL, BATCH)),
    "Two replicas": (Split(replicas=2), (CROWD,)),
    APART: (Split(ranks=2, apart=True), (DECODE, PREFILL, BATCH)),
    "Two stages on two hosts": (Split(stages=2, apart=True), (DECODE, PREFILL, BATCH)),
}
MADE_UP_320M = {
    "model_type": "llama",
    "vocab_size": 49_152,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}

Rates = dict[str, dict[Work, list[float]]]


def start(
    stack: ExitStack, flags: list[str], split: Split, logs: Path
) -> tuple[Server, Host | None]:
    sizes = {"tensor": split.ranks, "pipeline": split.stages, "data": split.replicas}
    flags = [*flags, *(f"--{kind}-parallel-size={size}" for kind, size in sizes.items())]
    flags += ["--max-model-len=1024", f"--max-num-batched-tokens={CHUNK_TOKENS}"]
    flags += ["--api-server-count=1"] * (split.replicas > 1)
    # Each server's cache holds its work and no more, so that all of them fit in memory together.
    flags += [f"--num-gpu-blocks-override={320 if split.workers == 1 else 200}"]
    if not split.apart:
        return stack.enter_context(serve([*flags, *NO_DRAFTS], logs / str(split))), None
    hosts, servers = stack.enter_context(on_two_hosts(flags, logs, {}, a_core_each=True))
    return servers[0], hosts[0]


def time_on_host(server: Server, host: Host | None, work: Work) -> float:
    with ExitStack() as stack:
        if host:  # The clients' threads begin in this one's namespace.
            stack.enter_context(host.entered())
        time_server(server, WARM_UP)
        return time_server(server, work)


def measure(flags: list[str], names: list[str], rounds: int, logs: Path) -> Rates:
    rates: Rates = {name: defaultdict(list) for name in names}
    with ExitStack() as stack:
        with ThreadPoolExecutor(2) as starters:  # A start keeps only one core busy.
            started = starters.map(lambda name: start(stack, flags, SPLITS[name][0], logs), names)
            servers = dict(zip(names, started, strict=True))
        for turn in range(1, rounds + 1):
            for work in SPLITS[ONE][1]:
                takers = [name for name in names if work in SPLITS[name][1]]
                for name in takers if len(takers) > 1 else ():
                    rates[name][work].append(latest := time_on_host(*servers[name], work))
                    print(f"Round {turn}. {work.name}, {name}: {latest:.1f}", flush=True)
    return rates


def modelled(machine: Machine, shape: Shape, name: str, work: Work) -> float:
    split = SPLITS[name][0]
    return rate(work, shape, split, machine.shared(split.workers))


def fit(rates: Rates, shape: Shape) -> Machine:
    """Three cells give the machine's rates and gloo's latency. The others test the model."""

    def error(name: str, work: Work, machine: Machine) -> float:
        return modelled(machine, shape, name, work) - median(rates[name][work])

    machine = Machine(read_rate=40e9, multiply_rate=200e9, network_latency=200e-6)
    cells = [("multiply_rate", ONE, PREFILL), ("read_rate", ONE, DECODE)] * 2
    for field, name, work in [*cells, ("network_latency", APART, DECODE)]:
        if rates.get(name, {}).get(work):
            machine = fitted(machine, field, partial(error, name, work))
    return machine


def report(rates: Rates, shape: Shape, machine: Machine) -> None:
    print(
        "\n| Split | Work | Tokens a second | Against one worker | Modelled |\n" + "|---" * 5 + "|"
    )
    for name, own in rates.items():
        for work, each in own.items():
            ratio = "" if name == ONE else speed_up(rates[ONE][work], each)
            expected = modelled(machine, shape, name, work)
            print(f"| {name} | {work.name} | {median(each):.1f} | {ratio} | {expected:.1f} |")
    print(f"\n{machine}")


def predict(measured: Machine, weight_bytes: int) -> None:
    """For Llama-3-8B's sizes, on sockets that have 32 of these cores and read 200 GB/s."""
    shape = Shape(32, 4096, 1024, 14_336, 128_256, weight_bytes)
    # The link is assumed, since the fitted one shares each worker's only core with gloo's thread.
    socket = Machine(200e9, 16 * measured.multiply_rate, network_latency=230e-6, network_rate=3e9)
    splits = {
        "One socket": Split(),
        "Two sockets, as ranks": Split(ranks=2),
        "Two sockets, as stages": Split(stages=2),
        "Two sockets, as replicas": Split(replicas=2),
        "Four hosts, as ranks": Split(ranks=4, apart=True),
        "Four hosts, as stages": Split(stages=4, apart=True),
        "Four hosts, as replicas": Split(replicas=4, apart=True),
    }
    works = DECODE, PREFILL, CROWD
    print(f"\n| Prediction | {' | '.join(work.name for work in works)} |\n" + "|---" * 4 + "|")
    for name, split in splits.items():
        cells = (f"{rate(work, shape, split, socket):,.0f}" for work in works)
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Llama; by default, a made-up one of 320M weights")
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--splits", nargs="+", choices=[*SPLITS][1:], default=[*SPLITS][1:])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if len(os.sched_getaffinity(0)) != 2:
        parser.error("it needs exactly two cores. Run it under taskset -c 0,1")
    with TemporaryDirectory() as scratch:
        if not args.model:
            write_checkpoint(Path(scratch, "model"), MADE_UP_320M)
        model = args.model or f"{scratch}/model"
        flags = [model, *["--quantization=smoothquant"] * args.int8]
        rates = measure(flags, [ONE, *args.splits], args.rounds, Path(scratch))
        shape = Shape.of(AutoConfig.from_pretrained(model), 1 if args.int8 else 2)
    report(rates, shape, machine := fit(rates, shape))
    predict(machine, shape.weight_bytes)


if __name__ == "__main__":
    main()
