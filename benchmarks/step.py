"""Times the engine's steps, and how much of each lies outside the kernels.

With --against, it does so in turns with another installation, such as that of an earlier commit.
"""

import argparse
import functools
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any

from server import LOCAL_ONLY
from timing import speed_up

# Requests, their prompts' tokens, and the steps that are timed after the prompts, if any.
WORK = {"Decode, one stream": (1, 8, 48), "Decode, 16 at once": (16, 8, 16), "Prefill": (1, 512, 0)}
_REPLY = "Seconds: "


def time_for_parent(model: str, quantization: str | None, bursts: bool) -> None:
    """Answers each line that names a work with the seconds of its steps, and of their kernels."""
    from vllm import LLM, SamplingParams

    from vllm_backend_ops import _native

    seconds: Counter[str] = Counter()

    def timed(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            seconds[kind] += time.perf_counter() - start  # type: ignore[assignment]
            return result

        return run

    for name, each in vars(_native).copy().items():
        if callable(each) and not isinstance(each, type):
            setattr(_native, name, timed("kernels", each))
    _native.Graph.replay = timed("kernels", _native.Graph.replay)
    options = {"max_model_len": 1024, "additional_config": {"speculation": bursts}}
    llm = LLM(model, quantization=quantization, kv_cache_memory_bytes=1 << 29, **options)
    engine = llm.llm_engine
    engine.engine_core.get_output = timed("step", engine.engine_core.get_output)
    for turn, line in enumerate(sys.stdin):
        requests, length, steps = WORK[line.strip()]
        # So hot an answer repeats nothing, and gets no drafts.
        params = SamplingParams(max_tokens=steps + 1, temperature=2 * bursts, ignore_eos=True)
        for index in range(requests):
            tokens = random.Random(f"{turn} {index}").choices(range(100, 10_000), k=length)
            engine.add_request(f"{turn} {index}", {"prompt_token_ids": tokens}, params)
        if steps:
            engine.step()
        seconds.clear()
        while engine.has_unfinished_requests():
            engine.step()
        times = [seconds[kind] / max(steps, 1) for kind in ("step", "kernels")]
        print(f"{_REPLY}{json.dumps(times)}", flush=True)


def ask(child: Any, work: str) -> list[float]:
    print(work, file=child.stdin, flush=True)
    for line in child.stdout:
        if _REPLY in line:
            return json.loads(line.partition(_REPLY)[2])
    raise RuntimeError("The engine ended early. Its error is above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="PYTHON", help="the other installation's interpreter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--float", action="store_true", help="serve without quantization")
    parser.add_argument(
        "--bursts", action="store_true", help="leave speculation on, for its bursts"
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        time_for_parent(args.model, None if args.float else "smoothquant", args.bursts)
        return
    pythons = {"This": sys.executable} | ({"Other": args.against} if args.against else {})
    environment = os.environ | LOCAL_ONLY | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    start = functools.partial(
        subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
    )
    rounds: dict[tuple[str, str], list[list[float]]] = defaultdict(list)
    with ExitStack() as stack:
        children = {}
        for name, python in pythons.items():
            children[name] = stack.enter_context(start([python, *sys.argv, "--child"]))
            for work in WORK:
                ask(children[name], work)
        for turn in range(args.rounds):
            for work in WORK:
                for name in sorted(children, reverse=bool(turn % 2)):
                    rounds[work, name].append(ask(children[name], work))
    print(
        "| Work | Engine | Step, ms | Outside the kernels, ms | Speed-up |\n|---|---|---|---|---|"
    )
    for (work, name), times in sorted(rounds.items()):
        steps, others = [step for step, _ in times], rounds.get((work, "Other"))
        ratio = speed_up(steps, [step for step, _ in others]) if others and name == "This" else ""
        outside = median(step - kernels for step, kernels in times)
        print(f"| {work} | {name} | {1e3 * median(steps):.1f} | {1e3 * outside:.2f} | {ratio} |")


if __name__ == "__main__":
    main()
