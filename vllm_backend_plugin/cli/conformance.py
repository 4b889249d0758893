"""Check each op that a backend offers against the reference."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from vllm_backend_plugin.cli.options import positive

if TYPE_CHECKING:
    from vllm_backend_ops.conformance import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", metavar="NAME", help="by default, the one that would serve on the CPU")
    add("--op", metavar="NAME", action="append", help="only this one; repeat it for more")
    add("--cases", metavar="N", type=positive, default=30, help="for each op (default: 30)")
    add("--time", action="store_true", help="also show times, and speed-ups over the reference")
    add("--json", metavar="FILE", type=Path)
    add("--junit", metavar="FILE", type=Path)


def run(args: argparse.Namespace) -> int:
    for file in filter(None, (args.json, args.junit)):
        file.open("a").close()  # so that a wrong path fails before the work
    from vllm_backend_ops import conformance
    from vllm_backend_ops.registry import load_backend

    backend, results = load_backend(args.backend), []
    print(f"{backend.name} ({backend.device.description})")
    for op in args.op or conformance.OP_NAMES:
        results.append(result := conformance.check(backend, op, args.cases, args.time))
        line = f"  {op:<24}{result.status:<12}{result.failure or ''}"
        if args.time and result.status == "pass":
            speed_up = result.reference_seconds / result.seconds
            line += f"{1e3 * result.seconds:8.1f} ms, {speed_up:.2g}x"
        print(line.rstrip(), flush=True)
    if args.json:
        report = {"backend": backend.name, "device": backend.device.description}
        args.json.write_text(json.dumps(report | {"ops": list(map(asdict, results))}, indent=2))
    if args.junit:
        _junit(backend.name, results).write(args.junit, encoding="utf-8", xml_declaration=True)
    return int(any(result.status == "fail" for result in results))


def _junit(backend: str, results: list["Result"]) -> ElementTree.ElementTree:
    statuses = [result.status for result in results]
    counts = {
        "tests": str(len(results)),
        "failures": str(statuses.count("fail")),
        "skipped": str(statuses.count("falls back")),
    }
    suite = ElementTree.Element("testsuite", counts, name=backend)
    for result in results:
        case = ElementTree.SubElement(
            suite, "testcase", classname=backend, name=result.op, time=f"{result.seconds:.6f}"
        )
        if result.status != "pass":
            kind = "failure" if result.status == "fail" else "skipped"
            ElementTree.SubElement(case, kind, message=result.failure or result.status)
    return ElementTree.ElementTree(suite)
