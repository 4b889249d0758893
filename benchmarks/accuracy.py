"""Measures how far each scheme's distributions are from transformers' in float32."""

import argparse
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from server import LOCAL_ONLY

# Before vLLM is imported. The engine runs in this process, where its logits can be read.
os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import peers
from vllm_backend_plugin.conversion.convert import float_engine, write_checkpoint
from vllm_backend_plugin.conversion.evaluation.scoring import (
    Comparison,
    Reference,
    local_engine,
    logits_of,
)
from vllm_backend_plugin.conversion.evaluation.texts import Text
from vllm_backend_plugin.conversion.recipe import Recipe
from vllm_backend_plugin.conversion.source import Source
from vllm_backend_plugin.system.host import thread_count
from vllm_backend_plugin.weights.plan import LoadPlan

WINDOW = 512
TOKENS = 4 * WINDOW
GROUPED, INT8_CACHE = "Groups of 32", "Default, int8 cache"
THEIR_BFLOAT16 = "transformers in bfloat16"

Scheme = Recipe | peers.Peer | str | None
"""A string is one of those three or a value of --quantization, and None serves in float."""

SCHEMES: dict[str, Scheme] = {
    GROUPED: GROUPED,
    "Plain W8A8": Recipe(alpha="off", largest_rotation=1),
    "SmoothQuant": Recipe(largest_rotation=1),
    "Default": "smoothquant",
    INT8_CACHE: INT8_CACHE,
    "4 bits": "smoothquant_w4a8",
    "Float": None,
    THEIR_BFLOAT16: THEIR_BFLOAT16,
}


def float32_model(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


def transformers_logits(model: Any, windows: list[list[int]]) -> Iterator[Tensor]:
    return (model(torch.tensor([tokens])).logits[0].float() for tokens in windows)


def peer_logits(name: str, peer: peers.LlamaCpp, windows: list[list[int]]) -> Iterator[Tensor]:
    logits = peer.logits(windows, thread_count())
    if logits[0].shape[1] != AutoConfig.from_pretrained(name).vocab_size:
        raise ValueError(f"{peer.file} has another vocabulary than {name}. Name its --model.")
    return map(torch.from_numpy, logits)


def in_groups_of_32(x: Tensor) -> Tensor:
    groups = x.unflatten(-1, (-1, 32))
    steps = (groups.abs().amax(dim=-1, keepdim=True) / 127).clamp(min=1e-30)
    return ((groups / steps).round() * steps).flatten(-2)


def simulate_groups_of_32(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(in_groups_of_32(layer.weight), requires_grad=False)
            layer.register_forward_pre_hook(lambda _, inputs: in_groups_of_32(inputs[0]))
        elif type(layer).__name__.endswith("Experts"):
            _simulate_experts(layer)


def _simulate_experts(layer: Any) -> None:
    for stack in (layer.gate_up_proj, layer.down_proj):
        stack.data = in_groups_of_32(stack.mT).mT if layer.is_transposed else in_groups_of_32(stack)
    layer.register_forward_pre_hook(lambda _, given: (in_groups_of_32(given[0]), *given[1:]))
    activate = layer._apply_gate
    layer._apply_gate = lambda x: in_groups_of_32(activate(x))


def measure(
    name: str, scheme: Scheme, references: list[Reference], window: int
) -> list[Comparison]:
    if isinstance(scheme, peers.LlamaCpp):
        return [r.compare(peer_logits(name, scheme, r.windows)) for r in references]
    if scheme == GROUPED:
        simulate_groups_of_32(model := float32_model(name))
        return [r.compare(transformers_logits(model, r.windows)) for r in references]
    if scheme == THEIR_BFLOAT16:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        model.requires_grad_(False)
        return [r.compare(transformers_logits(model, r.windows)) for r in references]
    with TemporaryDirectory() as folder:
        options = {"model": name, "quantization": scheme}
        if scheme == INT8_CACHE:
            options |= {"quantization": "smoothquant", "kv_cache_dtype": "int8_per_token_head"}
        if isinstance(scheme, Recipe):
            with float_engine(Source(name), Path(folder)) as llm:
                write_checkpoint(llm, Path(folder), scheme)
            options = {"model": folder, **LoadPlan(quantized=True).engine_arguments()}
        with local_engine(window, **options) as llm:
            return [r.compare(logits_of(llm, r.windows, "Measuring")) for r in references]


def print_row(scheme: str, results: list[Comparison]) -> None:
    cells = (f"{each.mean_kl:.4f} ({each.top_token_agreement:.1%})" for each in results)
    print(f"| {scheme} | {' | '.join(cells)} |", flush=True)


def compare(
    name: str,
    paths: list[Path],
    schemes: Mapping[str, Scheme],
    tokens: int = TOKENS,
    window: int = WINDOW,
) -> dict[str, list[Comparison]]:
    """Prints each scheme's figures for each text, and returns them. OpenVINO gives no logits."""
    texts = [Text.read(path, keep_blank_lines=True) for path in paths]
    tokenizer, results = AutoTokenizer.from_pretrained(name), {}
    print(f"| Mean KL (same top token) | {' | '.join(path.name for path in paths)} |")
    with ExitStack() as stack:
        model = float32_model(name)
        references = [
            stack.enter_context(Reference(windows, transformers_logits(model, windows)))
            for windows in (text.windows(tokenizer, window, tokens) for text in texts)
        ]
        del model
        for title, scheme in schemes.items():
            if not isinstance(scheme, peers.OpenVino):
                results[title] = measure(name, scheme, references, window)
                print_row(title, results[title])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="that were not used to calibrate")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="of each text")
    parser.add_argument("--window", type=int, default=WINDOW, help="tokens of context")
    parser.add_argument("--schemes", nargs="*", choices=SCHEMES, default=SCHEMES)
    peers.add_arguments(parser)
    args = parser.parse_args()
    schemes = {title: SCHEMES[title] for title in args.schemes} | peers.chosen(parser, args)
    compare(args.model, args.texts, schemes, args.tokens, args.window)


if __name__ == "__main__":
    main()
