"""Times embedding or reranking over HTTP, in turns with transformers and with ONNX Runtime."""

import argparse
import base64
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from server import Server, serve
from timing import in_turns, speed_up
from vllm_backend_plugin.system.host import thread_count

QUESTION = "Which of these says where it all began?"
BATCH, CLIENTS, BASELINE = 32, 2, "transformers, float32"

Engine = Callable[[list[str], bool], Tensor]
"""Takes the passages, and whether to rerank them."""


def passages_of(path: Path, count: int) -> list[str]:
    """Each has from 8 to 150 words."""
    words, choose = path.read_text().split(), random.Random(0)
    starts = (choose.randrange(len(words) - 150) for _ in range(count))
    return [" ".join(words[start : start + choose.randint(8, 150)]) for start in starts]


def served(server: Server, passages: list[str], reranks: bool) -> Tensor:
    def ask(batch: list[str]) -> list[Tensor]:
        if reranks:
            scored = server.post("/score", queries=QUESTION, documents=batch)["data"]
            return [torch.tensor([each["score"]]) for each in scored]
        answer = server.post("/v1/embeddings", input=batch, encoding_format="base64")["data"]
        vectors = (bytearray(base64.b64decode(each["embedding"])) for each in answer)
        return [torch.frombuffer(each, dtype=torch.float32) for each in vectors]

    batches = [passages[start : start + BATCH] for start in range(0, len(passages), BATCH)]
    with ThreadPoolExecutor(CLIENTS) as clients:
        return torch.stack([row for rows in clients.map(ask, batches) for row in rows])


@torch.inference_mode()
def in_sorted_batches(
    model: Callable[[Any], Tensor], tokenizer: Any, passages: list[str], reranks: bool
) -> Tensor:
    """Sorting by length keeps the padding small, as sentence-transformers does."""
    order, rows = torch.tensor(list(map(len, passages))).argsort(), []
    for indices in order.split(BATCH):
        texts = [passages[index] for index in indices]
        given = ([QUESTION] * len(texts), texts) if reranks else (texts,)
        output = model(inputs := tokenizer(*given, padding=True, return_tensors="pt"))
        if not reranks:
            output = functional.normalize((output * inputs.attention_mask[..., None]).sum(dim=1))
        rows.append(output)
    return torch.cat(rows)[order.argsort()]


def on_onnx_runtime(file: Path) -> Callable[[Any], Tensor]:
    runtime = import_module("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = runtime.InferenceSession(file, options)
    return lambda inputs: torch.from_numpy(
        session.run(None, {name: each.numpy() for name, each in inputs.items()})[0]
    )


def peers_of(model: str, onnx: Path | None, reranks: bool) -> dict[str, Engine]:
    kind = AutoModelForSequenceClassification if reranks else AutoModel
    oracle = kind.from_pretrained(model, dtype=torch.float32)
    peers = {BASELINE: lambda inputs: oracle(**inputs)[0]}
    peers |= {"ONNX Runtime": on_onnx_runtime(onnx)} if onnx else {}
    tokenizer = AutoTokenizer.from_pretrained(model)
    return {name: partial(in_sorted_batches, each, tokenizer) for name, each in peers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="from which the passages are cut")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--rerank", action="store_true")
    add("--onnx", type=Path, help="the model's file for ONNX Runtime, which must be installed")
    add("--passages", type=int, default=256)
    add("--rounds", type=int, default=5)
    args = parser.parse_args()
    passages = passages_of(args.text, args.passages)
    engines = peers_of(args.model, args.onnx, args.rerank)
    with TemporaryDirectory() as logs, ExitStack() as stack:
        for name, flags in {"float": [], "int8": ["--quantization=smoothquant"]}.items():
            pooling = '{"use_activation": false}' if args.rerank else '{"seq_pooling_type": "MEAN"}'
            flags += ["--runner=pooling", f"--pooler-config={pooling}"]
            server = stack.enter_context(serve([args.model, *flags], Path(logs, name)))
            engines[f"Plugin, {name}"] = partial(served, server)
        runs = {name: partial(each, passages, args.rerank) for name, each in engines.items()}
        results, seconds = {name: run() for name, run in runs.items()}, in_turns(runs, args.rounds)

    measure = "Largest change in a logit" if args.rerank else "Least cosine"
    print(f"| Engine | Passages a second | Against transformers | {measure} |\n" + "|---" * 4 + "|")
    for name, own in seconds.items():
        pair = results[name], results[BASELINE]
        error = (
            torch.dist(*pair, torch.inf)
            if args.rerank
            else functional.cosine_similarity(*pair).min()
        )
        ratio = speed_up(own, seconds[BASELINE])
        print(f"| {name} | {len(passages) / median(own):.1f} | {ratio} | {error:.4f} |")
    if args.onnx:
        print(f"\nInt8 against ONNX: {speed_up(seconds['Plugin, int8'], seconds['ONNX Runtime'])}")


if __name__ == "__main__":
    main()
