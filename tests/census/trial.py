"""Builds one architecture, asks `doctor`, serves it, and compares it with transformers."""

import io
import json
import multiprocessing
import re
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from typing import NamedTuple

from census.architectures import lay_out_as_published, tiny_config
from support.checkpoints import oracle_logprobs
from support.engines import engine, largest_error, random_prompts, run_scored
from support.shrinking import save_random
from vllm_backend_plugin import cli

SERVED = "Fused", "Unfused"
REFUSED, UNBUILT = "Refused", "No tiny model"
WRONG, FAILS, DISPUTED = FAULTS = "**Wrong**", "**Fails**", "**Not as `doctor` says**"
TOLERANCE = 2e-3


class Outcome(NamedTuple):
    verdict: str
    note: str = ""


def try_out(architecture, folder):
    try:
        oracle = save_random(folder, architecture, tiny_config(architecture))
        lay_out_as_published(architecture, folder)
        if not oracle_logprobs(oracle, random_prompts([40])[0]).isfinite().all():
            raise ValueError("transformers' own scores are not finite")
    except Exception as error:
        return Outcome(UNBUILT, _cause(error, folder))
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as apart:
        report = apart.submit(_doctor, folder).result()
    outcome = _serve(folder, oracle)
    if outcome.verdict in FAULTS:
        return outcome
    fused = report["ready"] and report["model"]["forward"].startswith("the fused")
    expected = SERVED[not fused] if report["ready"] else REFUSED
    if outcome.verdict != expected:
        return Outcome(DISPUTED, f"{outcome.verdict}, and not {expected}. {outcome.note}")
    return outcome


def _doctor(folder):
    with redirect_stdout(io.StringIO()) as printed:
        cli.run(["doctor", str(folder), "--json", "--dtype", "float32", "--language-model-only"])
    return json.loads(printed.getvalue()[printed.getvalue().index("{\n") :])


def _serve(folder, oracle):
    with ExitStack() as stack:
        try:
            options = {"dtype": "float32", "max_model_len": 128, "language_model_only": True}
            options["max_num_batched_tokens"] = 128  # Some models take only whole prompts.
            llm = stack.enter_context(engine(folder, **options))
        except Exception as error:
            return Outcome(REFUSED, _cause(error, folder))
        try:
            scored = run_scored(llm, random_prompts([1, 7, 70, 100]))
        except Exception as error:
            return Outcome(FAILS, _cause(error, folder))
        (fused,) = llm.collective_rpc(lambda worker: bool(worker.model_runner._patches))
    if not (error := largest_error(scored, oracle)) < TOLERANCE:
        return Outcome(WRONG, f"It is off by {error:.2g}.")
    return Outcome(SERVED[not fused])


def _cause(error, folder):
    traceback.print_exception(error)
    message = " ".join(str(error).replace(str(folder), "it").split())
    if found := re.search(r"(?:which needs|because|does not support(?! it)) (.*?)\.( |$)", message):
        return found[1]
    if isinstance(error, ModuleNotFoundError):
        return "vLLM's code for it imports a package for GPUs"
    return "vLLM cannot build it from transformers' default config, or without its own tokenizer"
