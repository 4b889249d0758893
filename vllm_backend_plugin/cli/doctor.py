"""Check that this host, and a model, are ready to serve."""

import argparse
import json
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.cli.diagnosis import Report
from vllm_backend_plugin.cli.options import MODEL_HELP, add_loading_arguments, positive
from vllm_backend_plugin.system.sizes import in_gib

_OWN_ARGUMENTS = "json", "verbose", "run", "mmproj"
_LONG_TABLES = "ops", "patches"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="also list the ops and the patches")
    parser.add_argument("--quantization", metavar="smoothquant")
    parser.add_argument("--language-model-only", action="store_true")
    parser.add_argument("--tensor-parallel-size", metavar="N", type=positive, default=1)
    parser.add_argument("--pipeline-parallel-size", metavar="N", type=positive, default=1)
    parser.add_argument("--tokenizer")
    parser.add_argument("--hf-config-path")
    parser.add_argument("--mmproj", metavar="FILE", help="a GGUF model's image projector")
    add_loading_arguments(parser)


def run(args: argparse.Namespace) -> int:
    report = _examine(args)
    if args.json:
        fields = asdict(report)
        result = {"ready": not report.errors, **fields.pop("sections"), **fields}
        print(json.dumps(result, indent=2))
    else:
        _print(report, args.verbose)
    return 1 if report.errors else 0


def _examine(args: argparse.Namespace) -> Report:
    from vllm_backend_plugin.cli.diagnosis.machine import examine_machine

    report, workers = Report(), args.tensor_parallel_size * args.pipeline_parallel_size
    examine_machine(report, workers)
    if args.model and not report.errors:
        from vllm_backend_plugin.cli.diagnosis.model import examine_model

        options = {name: value for name, value in vars(args).items() if name not in _OWN_ARGUMENTS}
        options["additional_config"] = {"mmproj": args.mmproj} if args.mmproj else {}
        try:
            examine_model(report, options)
        except RefusalError as error:
            report.errors.append(str(error))
        except Exception as error:  # serving runs the same code, and would end here too
            report.errors.append(
                f"vLLM fails on {args.model}, with {error!r}. Check its config.json against the "
                "published one."
            )
    return report


def _print(report: Report, verbose: bool) -> None:
    print("Serving would fail." if report.errors else "Ready to serve.")
    for kind, messages in (("error", report.errors), ("warning", report.warnings)):
        for message in messages:
            print(f"{kind}: {message}")
    for title, facts in report.sections.items():
        if title in _LONG_TABLES and not verbose:
            continue
        print(f"\n{title.capitalize()}")
        if title in _LONG_TABLES:
            _print_grouped(facts, "{}: " if title == "ops" else "{}\n    ")
        else:
            for name, value in facts.items():
                label = name.removesuffix("_bytes").replace("_", " ")
                print(f"  {label:<21}{_format_value(name, value)}")


def _print_grouped(facts: dict[str, str], heading: str) -> None:
    groups = defaultdict(list)
    for name, value in facts.items():
        groups[value].append(name)
    for value, names in groups.items():
        print(f"  {heading.format(value)}{', '.join(names)}")


def _format_value(name: str, value: Any) -> str:
    if value is None:
        return "none"
    return in_gib(value) if name.endswith("_bytes") else str(value)
