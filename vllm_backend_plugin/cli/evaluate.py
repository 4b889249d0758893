"""Measure how far a model's predictions, embeddings or scores are from a reference's."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.cli.options import MODEL_HELP, add_loading_arguments, positive
from vllm_backend_plugin.conversion.evaluation.texts import Text

if TYPE_CHECKING:
    from vllm_backend_plugin.conversion.evaluation.scoring import AnyComparison

_ROWS = {
    "tokens": ("Tokens", "d"),
    "perplexity": ("Perplexity", ".3f"),
    "reference_perplexity": ("Reference perplexity", ".3f"),
    "mean_kl": ("Mean KL", ".5f"),
    "top_token_agreement": ("Top-token agreement", ".1%"),
    "passages": ("Passages", "d"),
    "least_cosine": ("Least cosine", ".5f"),
    "largest_change": ("Largest change", ".5f"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--reference", metavar="FLOAT_MODEL", required=True)
    add("--text", metavar="FILE", type=Path, required=True, help="plain text or JSON records")
    add(
        "--tokens", metavar="N", type=positive, default=2048, help="use the first N (default: 2048)"
    )
    add(
        "--window", metavar="N", type=positive, default=512, help="tokens of context (default: 512)"
    )
    add(
        "--reference-dtype",
        choices=["auto", "float32"],
        default="float32",
        help="auto halves its memory",
    )
    add(
        "--quantization",
        choices=["smoothquant", "smoothquant_w4a8"],
        help="quantize MODEL as `vllm serve` would",
    )
    add("--json", action="store_true")
    add_loading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    result = _compare(args, Text.read(args.text, keep_blank_lines=True, most_tokens=args.tokens))
    if args.json:
        print(json.dumps(asdict(result)))
        return
    for field, value in asdict(result).items():
        name, form = _ROWS[field]
        print(f"{name:<21}{value:>10{form}}")


def _compare(args: argparse.Namespace, text: Text) -> "AnyComparison":
    from vllm.engine.arg_utils import EngineArgs

    from vllm_backend_plugin.conversion.evaluation.scoring import local_engine, reference_of
    from vllm_backend_plugin.startup.arguments import require_json_files

    require_json_files(EngineArgs(args.model))
    require_json_files(EngineArgs(args.reference))
    trust = {"trust_remote_code": args.trust_remote_code}
    model = {"model": args.model, "revision": args.revision, "dtype": args.dtype, **trust}
    reference_model = {"model": args.reference, "dtype": args.reference_dtype, **trust}
    if args.reference == args.model:
        reference_model["revision"] = args.revision
    configs = [EngineArgs(**each).create_model_config() for each in (model, reference_model)]
    windows = _common_windows(configs, text, args)

    with local_engine(args.window, **reference_model) as llm:
        reference = reference_of(llm, windows)
    with reference, local_engine(args.window, quantization=args.quantization, **model) as llm:
        return reference.measure(llm, "Scoring the model")


def _common_windows(configs: list[Any], text: Text, args: argparse.Namespace) -> list[list[int]]:
    from vllm_backend_plugin.conversion.evaluation.scoring import prompt_windows

    length = min(args.window, *(config.max_model_len - 1 for config in configs))
    windows, others = (prompt_windows(config, text, length, args.tokens) for config in configs)
    kinds = {(config.get_vocab_size(), config.runner_type) for config in configs}
    if windows != others or len(kinds) > 1:
        raise RefusalError(
            f"{args.model} and {args.reference} have different vocabularies, tasks or chat "
            "templates. Name the float model that it was made from."
        )
    if max(map(len, windows), default=0) < 2:
        raise RefusalError(
            f"Perplexity needs two tokens in a row from {text.path}. Give more text."
        )
    return windows
