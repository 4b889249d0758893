"""Times an agent's loop through the OpenAI client, with a restart, in turns with llama.cpp.

The loop is ten turns of one chat, a second chat on the same system prompt, and one more turn of the
first after a restart. Only the requests are timed, and every answer has the same length.
"""

import argparse
import json
import random
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import openai

from llama_server import LlamaServer
from server import TIMEOUT_SECONDS, Server, serve
from timing import speed_up
from vllm_backend_plugin.system.host import thread_count

Messages = list[dict[str, str]]
Start = Callable[[], AbstractContextManager[Server]]

TURNS, ANSWER_TOKENS, CONTEXT = 10, 48, 8192
_THINGS = "orders", "invoices", "tickets", "parcels", "accounts", "refunds", "products", "reviews"
_VERBS = "list", "find", "create", "update", "archive", "export", "count"


def system_prompt() -> str:
    """Describes 56 tools, in about 4,000 tokens."""
    tools = [
        {
            "name": f"{verb}_{things}",
            "description": f"Use this to {verb} {things} in the shop's records. It returns JSON.",
            "parameters": {
                "query": {"type": "string", "description": f"Words that the {things} must have"},
                "limit": {"type": "integer", "description": "How many to take at most"},
            },
        }
        for things in _THINGS
        for verb in _VERBS
    ]
    lines = "\n".join(map(json.dumps, tools))
    return f"You are a shop's assistant. Say what you found, and what to do next. Tools:\n{lines}"


def tool_result(turn: int) -> str:
    choose, things = random.Random(turn), _THINGS[turn % len(_THINGS)]
    states = "open", "paid", "late", "lost", "closed"
    rows = [
        {
            "id": choose.randrange(10**4),
            "state": choose.choice(states),
            "euros": choose.randrange(500),
        }
        for _ in range(6)
    ]
    return f"The tool list_{things} returned: {json.dumps(rows)}\nWhich of these need attention?"


def ask(server: Server, messages: Messages, text: str) -> tuple[float, int]:
    """Adds a turn to `messages`. Returns its seconds, and how many of its tokens were read."""
    http = openai.DefaultHttpxClient(trust_env=False, timeout=TIMEOUT_SECONDS)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=http) as client:
        create: Any = partial(client.chat.completions.create, model=client.models.list().data[0].id)
        messages.append({"role": "user", "content": text})
        options = {
            "max_tokens": ANSWER_TOKENS,
            "temperature": 0,
            "extra_body": {"ignore_eos": True},
        }
        start = time.perf_counter()
        reply = create(messages=messages, **options)
        seconds = time.perf_counter() - start
    messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return seconds, reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens


def run_loop(start: Start) -> dict[str, tuple[float, int]]:
    system = {"role": "system", "content": system_prompt()}
    chat = [system]
    with start() as server:
        first, *later = (ask(server, chat, tool_result(turn)) for turn in range(TURNS))
        second_chat = ask(server, [system], tool_result(TURNS))
    with start() as server:
        after_restart = ask(server, chat, tool_result(TURNS + 1))
    parts = {
        "The first turn": [first],
        "Nine more turns": later,
        "A second chat": [second_chat],
        "A turn after the restart": [after_restart],
        "The whole loop": [first, *later, second_chat, after_restart],
    }
    return {x: (sum(s for s, _ in own), sum(n for _, n in own)) for x, own in parts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--quantization", default="smoothquant_w4a8")
    add("--llama-cpp", nargs=2, type=Path, metavar=("PROGRAM_FOLDER", "GGUF"), required=True)
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    programs, file = (path.absolute() for path in args.llama_cpp)
    peer = LlamaServer(programs / "llama-server", file, [], thread_count(), CONTEXT, True)
    results: dict[str, dict[str, list[tuple[float, int]]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(args.rounds):
        with TemporaryDirectory() as scratch:
            settings = json.dumps({"prefix_cache_dir": f"{scratch}/prefixes"})
            flags = [
                args.model,
                "--quantization",
                args.quantization,
                "--additional-config",
                settings,
            ]
            starts: dict[str, Start] = {
                "Plugin": partial(serve, flags, Path(scratch, "log")),
                "llama.cpp": partial(peer.serve, 1),
            }
            for engine, start in starts.items():
                for part, result in run_loop(start).items():
                    results[part][engine].append(result)
    print("| Part | Tokens read | By llama.cpp | Seconds | llama.cpp's | Speed-up |")
    print("|---" * 6 + "|")
    for part, engines in results.items():
        seconds = [[each for each, _ in runs] for runs in engines.values()]
        cells = [f"{median(read for _, read in runs):,.0f}" for runs in engines.values()]
        cells += [*(f"{median(each):.1f}" for each in seconds), speed_up(*seconds)]
        print(f"| {part} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
