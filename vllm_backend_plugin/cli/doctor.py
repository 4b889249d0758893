"""Check that this host, and a model, are ready to serve."""

import argparse
import json
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from vllm_backend_plugin.cli.options import (
    EXPECTED_ERRORS,
    add_loading_arguments,
    cause_of,
    positive,
)
from vllm_backend_plugin.diagnosis.report import Report, in_gib


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="a folder, or a name on the hub")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--quantization", choices=["smoothquant"])
    parser.add_argument("--tensor-parallel-size", metavar="N", type=positive, default=1)
    parser.add_argument("--pipeline-parallel-size", metavar="N", type=positive, default=1)
    add_loading_arguments(parser)


def run(args: argparse.Namespace) -> int:
    report = _examine(args)
    if args.json:
        fields = asdict(report)
        print(
            json.dumps({"ready": not report.errors, **fields.pop("sections"), **fields}, indent=2)
        )
    else:
        _print(report)
    return 1 if report.errors else 0


def _examine(args: argparse.Namespace) -> Report:
    from vllm_backend_plugin.diagnosis.machine import examine_machine

    report, workers = Report(), args.tensor_parallel_size * args.pipeline_parallel_size
    examine_machine(report, workers)
    if args.model and not report.errors:
        from vllm_backend_plugin.diagnosis.model import examine_model

        options = {name: value for name, value in vars(args).items() if name not in ("json", "run")}
        try:
            examine_model(report, options, workers)
        except EXPECTED_ERRORS as error:
            report.errors.append(cause_of(error))
    return report


def _print(report: Report) -> None:
    for title, facts in report.sections.items():
        print(title.capitalize())
        if title in ("ops", "patches"):
            groups = defaultdict(list)
            for name, value in facts.items():
                groups[value].append(name)
            for value, names in groups.items():
                print(
                    f"  {value}: {', '.join(names)}"
                    if title == "ops"
                    else "\n    ".join([f"  {value}", *names])
                )
        else:
            for name, value in facts.items():
                print(f"  {name.removesuffix('_bytes').replace('_', ' '):<21}{_shown(name, value)}")
    print()
    for kind, messages in (("warning", report.warnings), ("error", report.errors)):
        for message in messages:
            print(f"{kind}: {message}")
    print("Serving would fail." if report.errors else "Ready to serve.")


def _shown(name: str, value: Any) -> str:
    if value is None:
        return "none"
    return in_gib(value) if name.endswith("_bytes") else str(value)
