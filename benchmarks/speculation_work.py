"""The workloads of speculation.py, and how a server is timed on one."""

import json
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cycle
from server import Server
from work import fresh_tokens

Tokens = list[int]
_IN_A_ROW = 4


@dataclass(frozen=True)
class Workload:
    title: str
    prompts: Callable[[Server], list[Tokens]]
    """Those of one round. The server is one of ours, for its tokenizer."""
    at_once: int = 1
    output: int = 128
    made_up: bool = False


def _chats(server: Server, kind: str) -> list[Tokens]:
    chats = map(json.loads, Path(__file__).with_name("chats.jsonl").read_text().splitlines())
    turns = [{"role": "user", "content": each["prompt"]} for each in chats if each["kind"] == kind]
    return [server.post("/tokenize", messages=[turn])["tokens"] for turn in turns]


def _stretches(count: int) -> Callable[[Server], list[Tokens]]:
    prompts = cycle.prompts()
    return lambda _: [next(prompts) for _ in range(count)]


WORKLOADS = {
    "editing": Workload("Editing or quoting", lambda server: _chats(server, "editing")),
    "open": Workload("Open questions", lambda server: _chats(server, "open")[:_IN_A_ROW]),
    "open-16": Workload("16 open questions at once", lambda server: _chats(server, "open"), 16),
    "prefill": Workload(
        "Prefill, 512 tokens", lambda _: [fresh_tokens(512) for _ in range(_IN_A_ROW)], output=1
    ),
    "made-up": Workload("Made-up model, one stream", _stretches(_IN_A_ROW), made_up=True),
    "made-up-16": Workload("Made-up model, 16 at once", _stretches(16), 16, made_up=True),
}


@dataclass(frozen=True)
class Run:
    rate: float
    """Tokens a second: of the answers, with the prompts' time counted too, or of a prefill."""
    answers: list[Tokens]
    """Empty for llama.cpp, which gives only text."""
    drafted: int
    accepted: int


def run(server: Server, work: Workload, prompts: list[Tokens], temperature: float) -> Run:
    def answer(prompt: Tokens) -> dict[str, Any]:
        options = {"max_tokens": work.output, "temperature": temperature, "seed": 0}
        fresh = {"cache_salt": uuid.uuid4().hex, "return_token_ids": True}
        return server.complete(prompt=prompt, **options, **fresh)

    server.complete(prompt="Hello", max_tokens=4)  # Its pages may have been idle.
    before = _draft_counters(server)
    with ThreadPoolExecutor(work.at_once) as clients:
        start = time.perf_counter()
        replies = list(clients.map(answer, prompts))
        seconds = time.perf_counter() - start
    counted = "prompt_tokens" if work.output == 1 else "completion_tokens"
    rate = sum(reply["usage"][counted] for reply in replies) / seconds

    drafted, accepted = (
        now - then for now, then in zip(_draft_counters(server), before, strict=True)
    )
    # llama.cpp counts its drafts in each reply instead.
    for timings in (reply.get("timings") or {} for reply in replies):
        drafted += timings.get("draft_n", 0)
        accepted += timings.get("draft_n_accepted", 0)
    answers = [reply["choices"][0].get("token_ids", []) for reply in replies]
    return Run(rate, answers, drafted, accepted)


def _draft_counters(server: Server) -> list[int]:
    names = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted"))
    return [int(server.metric(name)) for name in names]
