"""Serves a tiny random model of each architecture, and compares it with transformers."""

import argparse
import multiprocessing
import os
import signal
import sys
from collections import Counter, defaultdict
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory

from server import LOCAL_ONLY

# Before vLLM is imported. Each trial is a fork of this process, with its engine inside it.
os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1")

from vllm.plugins import load_general_plugins

from census.architectures import architectures
from census.trial import FAILS, FAULTS, REFUSED, SERVED, UNBUILT, Outcome, try_out
from vllm_backend_plugin.patches import patch_sets

HEADING, MOST_SECONDS = "## Verdicts\n", 300


def _in_child(architecture, log, results):
    signal.alarm(MOST_SECONDS)
    with log.open("w") as file, TemporaryDirectory() as folder:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
        results.send(try_out(architecture, Path(folder)))


def take_census(names, logs):
    waiting, running, outcomes = list(names), {}, {}
    forking = multiprocessing.get_context("fork")
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            name, (receiver, sender) = waiting.pop(0), forking.Pipe(duplex=False)
            child = forking.Process(target=_in_child, args=(name, logs / f"{name}.log", sender))
            child.start()
            sender.close()
            running[receiver] = name, child
        for receiver in wait(list(running)):
            name, child = running.pop(receiver)
            try:
                outcomes[name] = receiver.recv()
            except EOFError:
                outcomes[name] = Outcome(FAILS, "Its process ended, or took too long.")
            child.join()
            print(name, *outcomes[name], sep=" | ", flush=True)
    return outcomes


def report(outcomes):
    counts, groups = Counter(each.verdict for each in outcomes.values()), defaultdict(list)
    served, built = sum(counts[each] for each in SERVED), len(outcomes) - counts[UNBUILT]
    for name, (verdict, note) in sorted(outcomes.items()):
        groups[verdict, "" if verdict == UNBUILT else note].append(f"`{name}`")
    order = *FAULTS, *SERVED, REFUSED, UNBUILT
    rows = (
        f"| {verdict}{note and ': '}{note} | {', '.join(groups[verdict, note])} |\n"
        for verdict, note in sorted(groups, key=lambda key: (order.index(key[0]), key[1]))
    )
    return (
        f"Of {len(outcomes)} architectures, {built} could be built. Of those, {served} are served "
        f"({served / max(built, 1):.0%}), {counts[SERVED[0]]} of them on the fused decoder.\n\n"
        f"| Verdict | Architectures |\n|---|---|\n{''.join(rows)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", help="by default all")
    parser.add_argument("--page", type=Path, help="whose last section to rewrite")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep each trial's log")
    args = parser.parse_args()
    load_general_plugins()
    patch_sets()  # What these import, no trial has to.
    with TemporaryDirectory() as scratch:
        outcomes = take_census(args.architectures or architectures(), args.logs or Path(scratch))
    print(f"\n{report(outcomes)}")
    if args.page and not args.architectures:
        start, _, _ = args.page.read_text().partition(HEADING)
        args.page.write_text(f"{start}{HEADING}\n{report(outcomes)}")
    return int(any(each.verdict in FAULTS for each in outcomes.values()))


sys.exit(main())
