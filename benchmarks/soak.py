"""Many clients, some of them ill-behaved, on a KV cache that is too small for them all."""

import argparse
import asyncio
import json
import math
import random
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp

from server import NO_DRAFTS, TIMEOUT_SECONDS, Server, serve

CONTEXT = 512
SPLITS = "tensor", "pipeline", "data"
BEHAVIOURS = {"whole": 40, "streamed": 40, "disconnected": 12, "oversized": 4, "bad token": 4}


def varied_requests(count: int) -> list[dict[str, Any]]:
    choose, requests = random.Random(0), []
    shared = choose.choices(range(100, 30_000), k=40)
    for seed in range(count):
        own = choose.choices(range(100, 30_000), k=choose.randint(1, 60))
        own += own[-6:] * 4 * (seed % 4 < 2)  # The model goes on repeating, so lookups are right.
        sampling = {"temperature": 0} if seed % 2 else {"seed": seed, "top_p": 0.9}
        length = {"max_tokens": choose.randint(4, 48), "ignore_eos": True}
        requests.append(
            {"prompt": shared * (seed % 3 == 0) + own, "logprobs": 0} | sampling | length
        )
    return requests


def logprobs_of(answer: dict[str, Any]) -> list[float]:
    return answer["choices"][0]["logprobs"]["token_logprobs"]


async def outcome(session: Any, request: dict[str, Any], expected: list[float], how: str) -> str:
    changes: dict[str, dict[str, Any]] = {
        "whole": {},
        "oversized": {"prompt": [100] * (CONTEXT + 1)},
        "bad token": {"prompt": [100, 10**7]},
    }
    async with session.post(
        "/v1/completions", json=request | changes.get(how, {"stream": True})
    ) as reply:
        if reply.status != 200:
            refused = reply.status == 400 and how in ("oversized", "bad token")
            return "refused, rightly" if refused else f"WRONG: status {reply.status}"
        actual = logprobs_of(await reply.json()) if how == "whole" else []
        async for line in reply.content:
            if line.startswith(b"data: {"):
                actual += logprobs_of(json.loads(line[6:]))
                if how == "disconnected":
                    reply.close()
                    return "disconnected" if actual == expected[: len(actual)] else "WRONG: start"
    return "the same bits as alone" if actual == expected else "WRONG: answer"


async def load(
    server: Server, pool: list[tuple[Any, Any]], clients: int, seconds: int
) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    start = time.monotonic()

    async def client(session: Any, number: int) -> None:
        # The load ebbs in the last third, since drafts are made only for small batches.
        share = 1 - math.log(1 + number, 1 + clients) / 3
        choose = random.Random(number)
        while time.monotonic() < start + share * seconds:
            (how,) = choose.choices(list(BEHAVIOURS), list(BEHAVIOURS.values()))
            try:
                outcomes[await outcome(session, *choose.choice(pool), how)] += 1
            except (aiohttp.ClientError, TimeoutError) as error:
                outcomes[f"WRONG: lost ({type(error).__name__})"] += 1
                return

    async def watch() -> None:
        for tenth in range(1, 11):
            await asyncio.sleep(seconds / 10)
            memory = await asyncio.to_thread(server.memory)
            progress = f"{tenth * seconds // 10} s: {outcomes.total()} requests"
            print(f"After {progress}, {memory / 2**20:.0f} MiB", flush=True)

    connector, timeout = (
        aiohttp.TCPConnector(limit=0, force_close=True),
        aiohttp.ClientTimeout(TIMEOUT_SECONDS),
    )
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        await asyncio.gather(watch(), *(client(session, i) for i in range(clients)))
    return outcomes


def idle_share(server: Server, seconds: int = 20) -> float:
    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in server.processes())

    time.sleep(2)
    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--quantization", default="smoothquant")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--speculative-config", help="in the place of the default speculation")
    parser.add_argument("--disk-cache", action="store_true", help="keep prefixes on disk too")
    for kind in SPLITS:
        parser.add_argument(f"--{kind}-parallel-size", type=int, default=1)
    args = parser.parse_args()
    small = ["--max-model-len", str(CONTEXT), "--num-gpu-blocks-override", "96"]
    flags = [args.model, "--quantization", args.quantization, *small]
    flags += ["--kv-cache-dtype", args.kv_cache_dtype]
    split = {kind: getattr(args, f"{kind}_parallel_size") for kind in SPLITS}
    flags += [f"--{kind}-parallel-size={size}" for kind, size in split.items()]
    with TemporaryDirectory() as folder, ExitStack() as stack:
        with serve([*flags, *NO_DRAFTS], Path(folder, "log")) as plain:
            pool = [(each, logprobs_of(plain.complete(**each))) for each in varied_requests(96)]
        if args.speculative_config:
            flags += ["--speculative-config", args.speculative_config]
        if args.disk_cache:
            flags += ["--additional-config", json.dumps({"prefix_cache_dir": f"{folder}/kv"})]
        server = stack.enter_context(serve(flags, Path(folder, "log")))
        outcomes = asyncio.run(load(server, pool, args.clients, args.seconds))
        for name, count in outcomes.most_common():
            print(f"{count:>7}  {name}")
        print(f"{server.metric('vllm:num_preemptions_total'):>7.0f}  preemptions")
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
        print(f"{accepted:>7.0f}  drafts accepted")
        loaded = server.metric("vllm:external_prefix_cache_hits_total")
        print(f"{loaded:>7.0f}  tokens loaded from disk")
        idle, stuck = idle_share(server), server.metric("vllm:num_requests_running")
        print(f"Idle, it uses {idle:.1%} of a core, and has {stuck:.0f} requests running.")
        leftovers = server.leftovers_after_sigterm()
        print(f"Left after SIGTERM: {', '.join(leftovers) or 'nothing'}.")
        print(f"Its exit status is {(status := server.process.returncode)}.")
    return int(
        bool(leftovers or stuck or status)
        or idle > 0.02 * math.prod(split.values())
        or any(name.startswith("WRONG") for name in outcomes)
    )


if __name__ == "__main__":
    sys.exit(main())
