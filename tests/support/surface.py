"""States the public surface as facts, one a line, which a later release may add to but not change.

To record a release: PYTHONPATH=tests python -m support.surface tests/fixtures/surface/COMMIT.txt
"""

import argparse
import contextlib
import inspect
import io
import json
import os
import re
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from support.checkpoints import save_tiny
from vllm_backend_ops import hooks, ops
from vllm_backend_plugin import cli
from vllm_backend_plugin.settings import Settings

PACKAGES = "vllm_backend_ops", "vllm_backend_models", "vllm_backend_plugin"
EXPORTERS = (
    *PACKAGES[:2],
    "vllm_backend_errors",
    "vllm_backend_ops.conformance",
    "vllm_backend_plugin.quantization",
)


def parameter_facts(name, function):
    parameters = inspect.signature(function).parameters.values()
    named = [
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    required = [each.name for each in named if each.default is each.empty]
    yield f"{name} requires ({', '.join(required)})"
    for place, each in enumerate(named):
        default = "" if each.default is each.empty else f"={each.default!r}"
        where = "by keyword" if each.kind == each.KEYWORD_ONLY else f"at {place}"
        yield f"{name} takes {each.name}{default} {where}"


def name_facts():
    for module in map(import_module, EXPORTERS):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield f"{name} exists"
            if inspect.isfunction(value):
                yield from parameter_facts(name, value)
            elif inspect.isclass(value) and not issubclass(value, Exception):
                yield from parameter_facts(name, value)
                yield from (f"{name}.{each} exists" for each in public_members(value))


def public_members(kind):
    ours = (base for base in kind.__mro__ if base.__module__.startswith(PACKAGES))
    return {name for base in ours for name in vars(base) if not name.startswith("_")}


def backend_facts():
    # A vendor's kernel must have exactly its op's parameters, so even an optional one is a break.
    yield from (
        f"op {getattr(torch.ops.vllm_backend, name).default._schema}" for name in ops.__all__
    )
    yield f"backends register in {hooks.ENTRY_POINT_GROUP}"
    for name in public_members(hooks.BackendHooks):
        yield from parameter_facts(f"hook {name}", getattr(hooks.BackendHooks, name))


def command_facts():
    for command, module in cli._COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser())
        actions = parser._actions
        yield f"{command} requires ({', '.join(each.dest for each in actions if each.required)})"
        for action in actions:
            for flag in action.option_strings or [action.dest]:
                value = "no value" if action.nargs == 0 else "a value"
                yield f"{command} takes {flag}, with {value}, by default {action.default!r}"
                yield from (f"{command} {flag} may be {each}" for each in action.choices or ())


def choice_is_free(fact):
    """Tells whether a fact is about the choices of a flag that now takes any value."""
    if not (match := re.fullmatch(r"(\w+) (\S+) may be .*", fact)):
        return False
    cli._COMMANDS[match[1]].add_arguments(parser := argparse.ArgumentParser())
    return any(match[2] in each.option_strings and not each.choices for each in parser._actions)


def setting_facts():
    for name, field in Settings.model_fields.items():
        yield f"setting {name} is by default {field.default!r}"
    for package in map(import_module, PACKAGES):
        for file in Path(package.__file__).parent.rglob("*.py"):
            yield from (f"variable {each}" for each in re.findall(r'"(VBP_\w+)"', file.read_text()))


def json_facts(folder):
    save_tiny(folder, "llama")
    (folder / "text").write_text("A few words to score.")
    model, report = str(folder), folder / "report"
    doctor = printed_json("doctor", model, "--json")
    doctor["patches"] = None  # Its keys are the names of private things.
    yield from key_facts("doctor's JSON", doctor)
    scoring = "--reference", model, "--text", str(folder / "text")
    yield from key_facts("eval's JSON", printed_json("eval", model, *scoring, "--json"))
    cli.run(["conformance", "--op", "rms_norm", "--cases", "1", "--json", str(report)])
    yield from key_facts("conformance's JSON", json.loads(report.read_text()))


def printed_json(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli.run(arguments)
    return json.loads(re.search(r"^\{.*", output.getvalue(), re.DOTALL | re.MULTILINE)[0])


def key_facts(name, value, path=""):
    if isinstance(value, list):
        for each in value:
            yield from key_facts(name, each, f"{path}[]")
    elif isinstance(value, dict):
        for key, each in value.items():
            yield f"{name} has {path}.{key}"
            yield from key_facts(name, each, f"{path}.{key}")


def facts(folder):
    return {
        *name_facts(),
        *backend_facts(),
        *command_facts(),
        *setting_facts(),
        *json_facts(folder),
    }


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with TemporaryDirectory() as scratch:
        Path(sys.argv[1]).write_text("".join(f"{each}\n" for each in sorted(facts(Path(scratch)))))
