"""Times the engine's steps, and how much of each is attention or lies outside the kernels.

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
Work = tuple[int, int, int]
WORK = {"Decode, one stream": (1, 8, 48), "Decode, 16 at once": (16, 8, 16), "Prefill": (1, 512, 0)}
_REPLY = "Seconds: "


def time_for_parent(args: argparse.Namespace) -> None:
    """Answers each line, which holds a work, with the seconds of its steps and of their kernels."""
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
            setattr(_native, name, timed("attention" if "attention" in name else "kernels", each))
    _native.Graph.replay = timed("kernels", _native.Graph.replay)
    context = max(1024, args.prompt_tokens + 32)
    llm = LLM(
        args.model,
        quantization=None if args.quantization == "none" else args.quantization,
        max_model_len=context,
        kv_cache_memory_bytes=context << 19,
        hf_overrides={"max_position_embeddings": context} if args.prompt_tokens else {},
        additional_config={"speculation": args.bursts},
    )
    engine = llm.llm_engine
    engine.engine_core.get_output = timed("step", engine.engine_core.get_output)
    for turn, line in enumerate(sys.stdin):
        requests, length, steps = json.loads(line)
        # So hot an answer repeats nothing, and gets no drafts.
        params = SamplingParams(max_tokens=steps + 1, temperature=2 * args.bursts, ignore_eos=True)
        for index in range(requests):
            tokens = random.Random(f"{turn} {index}").choices(range(100, 10_000), k=length)
            engine.add_request(f"{turn} {index}", {"prompt_token_ids": tokens}, params)
        if steps:
            engine.step()
        seconds.clear()
        while engine.has_unfinished_requests():
            engine.step()
        times = [seconds[kind] / max(steps, 1) for kind in ("step", "kernels", "attention")]
        print(f"{_REPLY}{json.dumps(times)}", flush=True)


def ask(child: Any, work: Work) -> list[float]:
    print(json.dumps(work), file=child.stdin, flush=True)
    for line in child.stdout:
        if _REPLY in line:
            return json.loads(line.partition(_REPLY)[2])
    raise RuntimeError("The engine ended early. Its error is above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="PYTHON", help="the other installation's interpreter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", default="smoothquant", help="or none")
    parser.add_argument("--prompt-tokens", type=int, default=0, help="time only so long a prefill")
    parser.add_argument(
        "--bursts", action="store_true", help="leave speculation on, for its bursts"
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        time_for_parent(args)
        return
    pythons = {"This": sys.executable} | ({"Other": args.against} if args.against else {})
    environment = os.environ | LOCAL_ONLY | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    start = functools.partial(
        subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
    )
    rounds: dict[tuple[str, str], list[list[float]]] = defaultdict(list)
    works = {"Long prefill": (1, args.prompt_tokens, 0)} if args.prompt_tokens else WORK
    with ExitStack() as stack:
        children = {}
        for name, python in pythons.items():
            children[name] = stack.enter_context(start([python, *sys.argv, "--child"]))
            for warm_up in WORK.values():
                ask(children[name], warm_up)
        for turn in range(args.rounds):
            for work in works:
                for name in sorted(children, reverse=bool(turn % 2)):
                    rounds[work, name].append(ask(children[name], works[work]))
    print("| Work | Engine | Step, ms | Attention, ms | Outside the kernels, ms | Speed-up |")
    print("|---" * 6 + "|")
    for (work, name), times in sorted(rounds.items()):
        steps, others = [step for step, *_ in times], rounds.get((work, "Other"))
        ratio = speed_up(steps, [step for step, *_ in others]) if others and name == "This" else ""
        # In a replayed step, attention counts with the other kernels.
        attention = median(each for *_, each in times)
        outside = median(step - sum(kernels) for step, *kernels in times)
        cells = f"{1e3 * median(steps):.1f} | {1e3 * attention:.1f} | {1e3 * outside:.2f}"
        print(f"| {work} | {name} | {cells} | {ratio} |")


if __name__ == "__main__":
    main()
