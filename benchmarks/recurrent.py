"""RecurrentGemma-2B's layers, with made-up weights: the scan, decode, and a long context."""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, RecurrentGemmaConfig

from server import NO_DRAFTS, Server, serve
from timing import in_turns, speed_up
from vllm_backend_ops import ops
from work import Work, fresh_tokens, time_server

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = 32


def time_scan(tokens: int = 2048, blocks: int = 10, size: int = 256) -> None:
    x, output_gate = torch.randn(2, tokens, blocks * size)
    gates = torch.randn(tokens, blocks, 2, size).unbind(2)
    sequence = (torch.tensor(each, dtype=torch.int32) for each in ([0], [0, tokens], [tokens]))
    arguments: Any = (
        x,
        *gates,
        torch.rand(x.shape[1]),
        x[:1].clone(),
        *sequence,
        None,
        None,
        output_gate,
    )
    both: dict[str, Any] = {"ours": ops.rg_lru, "reference": ops.rg_lru.reference}
    seconds = in_turns({name: partial(op, *arguments) for name, op in both.items()}, rounds=9)
    print(f"The scan of {tokens} tokens: {1e3 * median(seconds['ours']):.1f} ms, ", end="")
    print(f"{speed_up(*seconds.values())} times as fast as the reference.\n")


def transformers_decoder(model: Any) -> Callable[[], object]:
    options = {"max_new_tokens": OUTPUT, "min_new_tokens": OUTPUT, "do_sample": False}
    return lambda: model.generate(torch.tensor([fresh_tokens(1)]), **options)


def time_decode(model: Any, servers: dict[str, Server]) -> None:
    work = Work("decode", prompt=0, output=OUTPUT)
    ours = {name: partial(time_server, server, work) for name, server in servers.items()}
    seconds = in_turns({"transformers, bfloat16": transformers_decoder(model), **ours}, rounds=5)
    print("| Decode | Tokens a second | Ratio (range) |\n|---|---|---|")
    for name, each in seconds.items():
        ratio = speed_up(each, seconds["transformers, bfloat16"])
        print(f"| {name} | {OUTPUT / median(each):.1f} | {ratio} |")


def time_growth(server: Server) -> None:
    """Each request extends the last, so that its prefill is that of the last 2,048 tokens."""
    print("\n| Context | Prefill, ms a token | Decode, ms a token | PSS, GiB |\n|---|---|---|---|")
    prompt = fresh_tokens(20_480)
    for length in range(2048, len(prompt) + 1, 2048):
        stamps = [
            time.perf_counter(),
            *server.token_times(prompt=prompt[:length], max_tokens=OUTPUT + 1),
        ]
        prefill, decode = (stamps[1] - stamps[0]) / 2048, (stamps[-1] - stamps[1]) / OUTPUT
        memory = server.memory() / 2**30
        print(f"| {length} | {1e3 * prefill:.2f} | {1e3 * decode:.1f} | {memory:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3, help="of the model's 26 (default: 3)")
    parser.add_argument(
        "--vocabulary", type=int, default=49_152, help="by default, the tokenizer's"
    )
    args = parser.parse_args()
    time_scan()
    sizes = {"num_hidden_layers": args.layers, "vocab_size": args.vocabulary}
    config = RecurrentGemmaConfig(intermediate_size=15_360, num_key_value_heads=1, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with TemporaryDirectory() as folder, ExitStack() as stack:
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
        common = [folder, "--max-model-len", "20608", "--kv-cache-memory-bytes", "64M"]
        environment = {"VLLM_CACHE_ROOT": f"{folder}/cache", "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
        servers = {
            name: stack.enter_context(
                serve([*common, *NO_DRAFTS, *flags], Path(folder, f"{name}.log"), environment)
            )
            for name, flags in {"bfloat16": [], "int8": ["--quantization", "smoothquant"]}.items()
        }
        time_decode(model, servers)
        time_growth(servers["int8"])


if __name__ == "__main__":
    main()
