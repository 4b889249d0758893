"""What is timed, and how a server is timed on it."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from server import Server


@dataclass(frozen=True)
class Work:
    name: str
    prompt: int
    output: int
    requests: int = 1
    context: int = 0
    """Tokens that are in the cache before the clock starts."""

    @property
    def tokens(self) -> int:
        return self.requests * (self.prompt + self.output)


WORK = {
    "decode": Work("Decode, 128 tokens", prompt=0, output=128),
    "prefill": Work("Prefill, 512 tokens", prompt=512, output=0),
    "batch": Work("16 at once, 128 in and 128 out", prompt=128, output=128, requests=16),
    "long-decode": Work("Decode after 4,096 tokens", prompt=0, output=128, context=4096),
    "long-prefill": Work("Prefill, 4,096 tokens", prompt=4096, output=0),
}


def fresh_tokens(count: int) -> list[int]:
    """No prefix cache has seen these."""
    return random.choices(range(100, 30_000), k=count)


def time_server(server: Server, work: Work) -> float:
    """Tokens a second, from the first request's start to the last one's end."""

    def request(prompt: list[int], output: int) -> None:
        answer = server.complete(prompt=prompt, max_tokens=output, temperature=0, ignore_eos=True)
        if answer["usage"]["completion_tokens"] != output:
            raise RuntimeError(f"Asked for {output} tokens, and got {answer['usage']}.")

    # A request needs at least one token in and one out.
    prompts = [fresh_tokens(work.context + max(work.prompt, 1)) for _ in range(work.requests)]
    for prompt in prompts if work.context else ():
        request(prompt[: work.context], 1)
    with ThreadPoolExecutor(work.requests) as clients:
        start = time.perf_counter()
        list(clients.map(lambda prompt: request(prompt, max(work.output, 1)), prompts))
        return work.tokens / (time.perf_counter() - start)
