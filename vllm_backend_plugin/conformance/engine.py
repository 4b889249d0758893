"""Checks one kind of model against transformers. The engine must run in this process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from vllm import LLM, SamplingParams
from vllm.config import PoolerConfig

from vllm_backend_ops.op import OPS
from vllm_backend_plugin.conformance.models import KINDS, VOCABULARY, Kind
from vllm_backend_plugin.conversion.convert import float_engine, write_checkpoint
from vllm_backend_plugin.conversion.evaluation.scoring import on_the_host
from vllm_backend_plugin.conversion.recipe import Recipe
from vllm_backend_plugin.conversion.source import Source

FLOAT_ERROR = 2e-3
"""The most by which a log-probability, or an embedding's value, may differ in float32."""
QUANTIZED_FACTOR = 1.5
"""A quantized model may be this many times as far from transformers as it is on the host."""

# The longer prompt takes two steps.
_PROMPTS = [[(7 * index) % 40 + 3 for index in range(length)] for length in (5, 45)]
_NEW_TOKENS, _REPEATS, _STEP_TOKENS = 6, 16, 32
_DRAFTS = "vllm:spec_decode_num_accepted_tokens"


@dataclass(frozen=True)
class ModelResult:
    kind: str
    status: Literal["pass", "fail"]
    failure: str | None = None
    fell_back: tuple[str, ...] = ()
    """The ops that it called, and for which the backend has no kernel."""


def check(kind: str) -> ModelResult:
    with TemporaryDirectory() as temporary:
        folder, called = Path(temporary), set[str]()
        oracle, limit = KINDS[kind].save(folder), FLOAT_ERROR
        if bits := KINDS[kind].bits:
            folder = _quantized(folder, bits)
            with on_the_host():
                limit = QUANTIZED_FACTOR * _error(KINDS[kind], folder, oracle, set())
        try:
            error = _error(KINDS[kind], folder, oracle, called)
        except Exception as fault:
            return ModelResult(kind, "fail", f"it raised {fault!r}")
    fell_back = tuple(sorted(name for name in called if not OPS[name].has_kernel))
    if error <= limit:
        return ModelResult(kind, "pass", None, fell_back)
    failure = f"it differs from transformers by {error:.3g}, where {limit:.3g} is allowed"
    return ModelResult(kind, "fail", failure, fell_back)


def _quantized(source: Path, bits: int) -> Path:
    (folder := source / "quantized").mkdir()
    with float_engine(Source(str(source)), folder) as llm:
        write_checkpoint(llm, folder, Recipe(bits=bits, calibration_tokens=512))
    return folder


def _error(kind: Kind, folder: Path, oracle: Any, called: set[str]) -> float:
    with _engine(kind, folder) as llm, ExitStack() as stack:
        for name, op in OPS.items():
            stack.enter_context(op.observed(partial(_note, called, name)))
        differences = _embed(llm, oracle) if kind.embeds else _generate(llm, oracle, kind)
        return float(torch.cat([each.flatten() for each in differences]).abs().max())


def _note(called: set[str], name: str, *_: Any, **__: Any) -> None:
    called.add(name)


@contextmanager
def _engine(kind: Kind, folder: Path) -> Iterator[LLM]:
    options: dict[str, Any] = {"additional_config": {"speculation": False}}
    if kind.speculates:
        options = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
    if kind.embeds:
        options["pooler_config"] = PoolerConfig(seq_pooling_type="MEAN")
    llm = LLM(
        str(folder),
        dtype="float32",
        max_model_len=64,
        max_num_batched_tokens=64 if kind.embeds else _STEP_TOKENS,
        max_num_seqs=len(_PROMPTS),
        max_logprobs=VOCABULARY,
        kv_cache_memory_bytes=16 << 20,
        use_tqdm_on_load=False,
        disable_log_stats=not kind.speculates,
        **options,
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def _requests() -> list[Any]:
    return [{"prompt_token_ids": each} for each in _PROMPTS]


def _embed(llm: LLM, oracle: Any) -> Iterator[Tensor]:
    for prompt, result in zip(_PROMPTS, llm.embed(_requests(), use_tqdm=False), strict=True):
        expected = functional.normalize(oracle(torch.tensor([prompt])).last_hidden_state.mean(1))
        yield torch.tensor(result.outputs.embedding) - expected


def _generate(llm: LLM, oracle: Any, kind: Kind) -> Iterator[Tensor]:
    """Yields the errors of log-probabilities. A plain request, which graphs hold, must agree."""
    options: Any = {"temperature": 0, "max_tokens": _NEW_TOKENS, "ignore_eos": True}
    if kind.speculates:  # An answer that repeats one token gives prompt lookup its drafts.
        options |= {"allowed_token_ids": _PROMPTS[0][:1], "max_tokens": _REPEATS}
    scored, plain = (
        llm.generate(_requests(), SamplingParams(logprobs=count, **options), use_tqdm=False)
        for count in (VOCABULARY, None)
    )
    if kind.speculates and not any(x.name == _DRAFTS and x.value for x in llm.get_metrics()):
        raise AssertionError("No draft was accepted, so speculation was not checked.")
    for prompt, with_scores, without in zip(_PROMPTS, scored, plain, strict=True):
        tokens, steps = list(with_scores.outputs[0].token_ids), with_scores.outputs[0].logprobs
        if list(without.outputs[0].token_ids) != tokens:
            raise AssertionError("A request gets other tokens if it asks for log-probabilities.")
        actual = torch.tensor(
            [[step[x].logprob for x in range(VOCABULARY)] for step in steps or ()]
        )
        logits = oracle(torch.tensor([prompt + tokens])).logits[0, -len(tokens) - 1 : -1]
        yield actual - logits.log_softmax(dim=1)
