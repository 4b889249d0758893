"""Measures how far one engine's next-token distributions are from another's."""

import os
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile, gettempdir
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from vllm import LLM, SamplingParams
from vllm.config import ModelConfig
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_backend_errors import RefusalError
from vllm_backend_models.families import find_family, transcribes
from vllm_backend_ops import ops
from vllm_backend_ops.registry import (
    BACKEND_VARIABLE,
    load_backend,
    requested_backend,
    select_backend,
)
from vllm_backend_plugin.conversion.evaluation.pooling import (
    EmbeddingComparison,
    PooledReference,
    ScoreComparison,
    pool_each,
)
from vllm_backend_plugin.conversion.evaluation.texts import Text
from vllm_backend_plugin.conversion.evaluation.window_executor import WindowExecutor

_ROWS_AT_A_TIME = 32


class MediaWindow(list[int]):
    """The tokens of a window with an image or audio. The engine is given `prompt` in its place."""

    def __init__(self, tokens: list[int], prompt: dict[str, Any]) -> None:
        super().__init__(tokens)
        self.prompt = prompt


@contextmanager
def on_the_host() -> Iterator[None]:
    """Puts the `cpu` backend in a device's place, where a float model may well not fit."""
    if load_backend().is_on_host:
        yield
        return
    asked = requested_backend()
    os.environ[BACKEND_VARIABLE] = "cpu"
    try:
        yield
    finally:
        os.environ[BACKEND_VARIABLE] = asked
        select_backend()


@contextmanager
def local_engine(window: int, **options: Any) -> Iterator[LLM]:
    """Yields an engine whose ops can be observed, given VLLM_ENABLE_V1_MULTIPROCESSING=0."""
    with on_the_host():
        llm = LLM(
            distributed_executor_backend=WindowExecutor.of(window),
            enforce_eager=True,  # a replayed step would pass the observers by
            max_num_seqs=1,
            max_num_batched_tokens=window,
            enable_chunked_prefill=True,
            enable_prefix_caching=False,
            use_tqdm_on_load=False,
            additional_config={"speculation": False},
            limit_mm_per_prompt={"video": 0},  # Gemma4 needs a step that holds a whole one
            **options,
        )
        try:
            yield llm
        finally:
            model = model_of(llm)
            llm.llm_engine.engine_core.shutdown()
            for parameter in model.parameters():  # the next engine needs the room now
                parameter.data = parameter.new_empty(0)


def model_of(llm: LLM) -> Any:
    """Returns the loaded model of an engine that has one worker, in this process."""
    (model,) = llm.apply_model(lambda model: model)
    return model


def prompt_windows(
    model: ModelConfig, text: Text, window: int, most_tokens: int
) -> list[list[int]]:
    """Cuts the text into prompts of up to `window` tokens, each ending as the model demands."""
    if transcribes(model.hf_config):
        raise RefusalError(
            f"{model.model} takes speech, so text cannot score it. `vllm-backend quantize` "
            "measures it on speech of its own."
        )
    family, tokenizer = find_family(model.hf_config), cached_tokenizer_from_config(model)
    opening, ending = [], family.prompts.ending(model.hf_config) if family else []
    if model.attn_type == "encoder_only":
        marks = tokenizer.encode("")
        opening, ending = marks[:1], marks[1:]
    length = min(window, model.max_model_len - 1) - len(own := opening + ending)
    if length < 1:
        raise RefusalError(
            f"Each prompt of {model.model} ends in {len(own)} tokens of its own, which leave no "
            f"room for text in a window of {window}. Use a larger --window."
        )
    windows = text.windows(tokenizer, length, most_tokens)
    return [opening + [token for token in each if token not in own] + ending for each in windows]


def prefill_each(
    llm: LLM, windows: list[list[int]], title: str
) -> Generator[list[int], None, None]:
    """Yields each window after the engine has run it."""
    if llm.runner_type == "pooling":
        with closing(pool_each(llm, windows, title)) as outputs:
            yield from (tokens for _, tokens in zip(outputs, windows, strict=True))
        return
    # Prompt log-probabilities send every token through the head, not just the last.
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
    with tqdm(desc=title, total=sum(map(len, windows)), unit="token", smoothing=0) as progress:
        for tokens in windows:
            plain = {"prompt_token_ids": tokens}
            prompt = tokens.prompt if isinstance(tokens, MediaWindow) else plain
            llm.generate(prompt, params, use_tqdm=False)
            progress.update(len(tokens))
            yield tokens


def logits_of(llm: LLM, windows: list[list[int]], title: str) -> Generator[Tensor, None, None]:
    seen: list[Tensor] = []
    with ops.token_logprobs.observed(lambda logits, _: seen.append(logits)):
        for _ in prefill_each(llm, windows, title):
            yield torch.cat(seen)
            seen.clear()


@dataclass(frozen=True)
class Comparison:
    tokens: int
    perplexity: float
    reference_perplexity: float
    mean_kl: float
    top_token_agreement: float


AnyComparison = Comparison | EmbeddingComparison | ScoreComparison


class Reference(AbstractContextManager["Reference"]):
    """Keeps a model's logits on disk, so that the two models are never in memory together.

    Their file has no name, so it goes with the process, however that ends.
    """

    def __init__(self, windows: list[list[int]], logits: Iterator[Tensor], skip: int = 0) -> None:
        """Stores the `logits`. KL and top-token agreement `skip` each window's first positions."""
        self.windows, self.is_finite, self._skip = windows, True, skip
        self._file = TemporaryFile()  # noqa: SIM115
        for index, window_logits in enumerate(logits):
            if index == 0:
                self._reserve(sum(map(len, windows)) * window_logits[0].nbytes)
            self.is_finite &= bool(window_logits.amax(dim=1).isfinite().all())
            self._file.write(window_logits.numpy().data)

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def measure(self, llm: LLM, title: str) -> Comparison:
        return self.compare(logits_of(llm, self.windows, title))

    def compare(self, logits: Iterator[Tensor]) -> Comparison:
        rows: list[Tensor] = []
        predicting: list[bool] = []
        self._file.seek(0)
        for actual, tokens in zip(logits, self.windows, strict=True):
            expected = torch.empty(actual.shape, dtype=torch.float32)
            self._file.readinto(expected.numpy().data)
            following = torch.tensor([*tokens[1:], 0])[:, None]
            parts = (t.split(_ROWS_AT_A_TIME) for t in (actual, expected, following))
            rows += map(_row_metrics, *parts)
            predicting += [True] * (len(tokens) - 1) + [False]
        figures = torch.cat(rows)
        counted = [index >= self._skip for each in self.windows for index in range(len(each))]
        kl, agreement = figures[counted, :2].mean(dim=0).tolist()
        perplexity, reference_perplexity = figures[predicting, 2:].mean(dim=0).exp().tolist()
        return Comparison(len(figures), perplexity, reference_perplexity, kl, agreement)

    def _reserve(self, size: int) -> None:
        try:
            os.posix_fallocate(self._file.fileno(), 0, size)
        except OSError as error:
            self._file.close()
            raise RefusalError(
                f"Cannot keep the reference's logits, {size / 2**20:,.1f} MiB, in {gettempdir()}: "
                f"{error.strerror}. Make room there, or set TMPDIR to a folder that has it."
            ) from None


def reference_of(llm: LLM, windows: list[list[int]], skip: int = 0) -> Reference | PooledReference:
    if llm.runner_type == "pooling":
        return PooledReference(llm, windows)
    # The progress bar must end its line before an error is printed.
    with closing(logits_of(llm, windows, "Scoring the reference")) as logits:
        return Reference(windows, logits, skip)


def _row_metrics(actual: Tensor, expected: Tensor, following: Tensor) -> Tensor:
    """Returns each row's KL, top-token agreement, and both models' loss on the next token."""
    actual, expected = (each.double().log_softmax(dim=-1) for each in (actual, expected))
    kl = torch.where(expected.isneginf(), 0, expected.exp() * (expected - actual)).sum(dim=-1)
    agree = actual.argmax(dim=-1) == expected.argmax(dim=-1)
    losses = (-each.gather(1, following)[:, 0] for each in (actual, expected))
    return torch.stack([kl, agree.double(), *losses], dim=1)
