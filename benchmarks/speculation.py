"""Times real chats with each method of speculation, in turns with the same model without it."""

import argparse
import json
import sys
import time
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoTokenizer

from server import NO_DRAFTS, Server, serve
from timing import speed_up

PLAIN, ALONE = "None", 4


def workloads(model: str) -> dict[str, list[list[str]]]:
    """Each is a list of batches of prompts."""
    tokenizer, by_kind = AutoTokenizer.from_pretrained(model), defaultdict(list)
    for line in Path(__file__).with_name("chats.jsonl").read_text().splitlines():
        chat = json.loads(line)
        turn = [{"role": "user", "content": chat["prompt"]}]
        text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        by_kind[chat["kind"]].append(text)
    return {
        "Editing or quoting": [[each] for each in by_kind["editing"]],
        "Open questions": [[each] for each in by_kind["open"][:ALONE]],
        "16 open questions at once": [by_kind["open"]],
    }


def run(server: Server, batches: list[list[str]], options: Any) -> tuple[float, list[list[int]]]:
    """Returns the answers' tokens a second, with the prompts' time counted too, and the tokens."""

    def answer(prompt: str) -> list[int]:
        fresh = {"cache_salt": uuid.uuid4().hex, "return_token_ids": True}
        return server.complete(prompt=prompt, **fresh, **options)["choices"][0]["token_ids"]

    with ThreadPoolExecutor(max(map(len, batches))) as clients:
        start = time.perf_counter()
        answers = [tokens for batch in batches for tokens in clients.map(answer, batch)]
        return sum(map(len, answers)) / (time.perf_counter() - start), answers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--draft", help="a small model, to time it as a draft too")
    add("--quantization", default="smoothquant_w4a8")
    add("--temperature", type=float, default=0)
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    methods = {PLAIN: NO_DRAFTS, "The default": []}
    if args.draft:
        draft = {"model": args.draft, "num_speculative_tokens": 7}
        methods["Draft model"] = ["--speculative-config", json.dumps(draft)]
    options = {"max_tokens": 128, "temperature": args.temperature, "seed": 0}
    work, differing = workloads(args.model), 0
    rates: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in methods}
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        servers = {}
        for name, method in methods.items():
            flags = [args.model, "--quantization", args.quantization, *method]
            servers[name] = stack.enter_context(serve(flags, Path(scratch, name)))
        for turn in range(1, args.rounds + 1):
            for title, batches in work.items():
                answers = {}
                for name, server in servers.items():
                    server.complete(prompt="Hello", max_tokens=4)  # Its pages may have been idle.
                    rate, answers[name] = run(server, batches, options)
                    rates[name][title].append(rate)
                    print(f"Round {turn}. {title}, {name}: {rate:.1f}", flush=True)
                differing += sum(each != answers[PLAIN] for each in answers.values())
        for name, server in list(servers.items())[1:]:
            counters = (
                f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "draft")
            )
            print(
                "{}: {:.0f} of {:.0f} drafts accepted.".format(name, *map(server.metric, counters))
            )

    print(f"\n| Speculation | {' | '.join(work)} |\n|---{'|---' * len(work)}|")
    for name, own in rates.items():
        cells = [f"{median(each):.1f}" for each in own.values()]
        if name != PLAIN:
            gains = (speed_up(rates[PLAIN][title], own[title]) for title in work)
            cells = [f"{cell}; {gain}" for cell, gain in zip(cells, gains, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\n{differing} runs differed from the plain one's tokens.")
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
