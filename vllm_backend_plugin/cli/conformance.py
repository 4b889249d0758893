"""Check each op that a backend offers against the reference, or whole models with --engine."""

import argparse
import json
import os
from dataclasses import asdict, astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.cli.options import positive

if TYPE_CHECKING:
    from vllm_backend_ops.registry import Backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", metavar="NAME", help="by default, the one that would serve")
    add("--engine", action="store_true", help="serve tiny models, against transformers")
    add("--model", metavar="KIND", action="append", help="with --engine, only this kind")
    add("--op", metavar="NAME", action="append", help="only this one; repeat it for more")
    add("--cases", metavar="N", type=positive, default=30, help="for each op (default: 30)")
    add("--time", action="store_true", help="also show times, and speed-ups over the reference")
    add("--json", metavar="FILE", type=Path)
    add("--junit", metavar="FILE", type=Path)


def run(args: argparse.Namespace) -> int:
    for file in filter(None, (args.json, args.junit)):
        file.open("a").close()  # so that a wrong path fails before the work
    if args.engine:  # Their progress would bury the report.
        os.environ.update(TQDM_DISABLE="1", TRANSFORMERS_VERBOSITY="error")
    from vllm_backend_ops.registry import BACKEND_VARIABLE, load_backend

    if (args.op or args.time) if args.engine else args.model:
        raise RefusalError("--op and --time check ops, and --model goes with --engine. Drop one.")
    if args.backend and args.engine:  # An engine takes its backend from there.
        os.environ[BACKEND_VARIABLE] = args.backend
    backend = load_backend(args.backend)
    print(f"{backend.name} ({backend.device.description})")
    results = _check_models(args.model) if args.engine else _check_ops(backend, args)
    if args.json:
        key = "models" if args.engine else "ops"
        report = {"backend": backend.name, "device": backend.device.description}
        args.json.write_text(json.dumps(report | {key: list(map(asdict, results))}, indent=2))
    if args.junit:
        _junit(backend.name, results).write(args.junit, encoding="utf-8", xml_declaration=True)
    return int(any(result.status == "fail" for result in results))


def _check_ops(backend: "Backend", args: argparse.Namespace) -> list[Any]:
    from vllm_backend_ops import conformance

    results = []
    for op in args.op or conformance.OP_NAMES:
        results.append(result := conformance.check(backend, op, args.cases, args.time))
        line = f"  {op:<24}{result.status:<12}{result.failure or ''}"
        if args.time and result.status == "pass":
            speed_up = result.reference_seconds / result.seconds
            line += f"{1e3 * result.seconds:8.1f} ms, {speed_up:.2g}x"
        print(line.rstrip(), flush=True)
    return results


def _check_models(kinds: list[str] | None) -> list[Any]:
    from vllm_backend_plugin.conformance import engine, models

    if unknown := set(kinds or ()) - models.KINDS.keys():
        raise RefusalError(f"No kind is called {min(unknown)!r}. Name one of {[*models.KINDS]}.")
    results = []
    for kind in kinds or models.KINDS:
        results.append(result := engine.check(kind))
        fell_back = result.fell_back and f"on the reference: {', '.join(result.fell_back)}"
        print(f"  {kind:<24}{result.status:<12}{result.failure or fell_back or ''}".rstrip())
    return results


def _junit(backend: str, results: list[Any]) -> ElementTree.ElementTree:
    statuses = [result.status for result in results]
    counts = {
        "tests": str(len(results)),
        "failures": str(statuses.count("fail")),
        "skipped": str(statuses.count("falls back")),
    }
    suite = ElementTree.Element("testsuite", counts, name=backend)
    for result in results:
        name, seconds = astuple(result)[0], getattr(result, "seconds", 0)
        case = ElementTree.SubElement(
            suite, "testcase", classname=backend, name=name, time=f"{seconds:.6f}"
        )
        if result.status != "pass":
            kind = "failure" if result.status == "fail" else "skipped"
            ElementTree.SubElement(case, kind, message=result.failure or result.status)
    return ElementTree.ElementTree(suite)
