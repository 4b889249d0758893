"""Measures how far one engine's next-token distributions are from another's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
from torch import Tensor
from tqdm import tqdm
from vllm import LLM, SamplingParams

from vllm_backend_ops import ops

_ROWS_AT_A_TIME = 32


@contextmanager
def local_engine(window: int, **options: Any) -> Iterator[LLM]:
    """One whose ops can be observed, given VLLM_ENABLE_V1_MULTIPROCESSING=0."""
    llm = LLM(
        enforce_eager=True,  # a replayed step would pass the observers by
        max_num_seqs=1,
        max_num_batched_tokens=window,
        enable_chunked_prefill=True,
        enable_prefix_caching=False,
        use_tqdm_on_load=False,
        **options,
    )
    try:
        yield llm
    finally:
        (model,) = llm.apply_model(lambda model: model)
        llm.llm_engine.engine_core.shutdown()
        for parameter in model.parameters():  # the next engine needs the room now
            parameter.data = parameter.new_empty(0)


def prefill_each(llm: LLM, windows: list[list[int]], title: str) -> Iterator[list[int]]:
    """Yields each window after the engine has run it."""
    # Prompt log-probabilities send every token through the head, not just the last.
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
    with tqdm(desc=title, total=sum(map(len, windows)), unit="token", smoothing=0) as progress:
        for tokens in windows:
            llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
            progress.update(len(tokens))
            yield tokens


def logits_of(llm: LLM, windows: list[list[int]], title: str) -> Iterator[Tensor]:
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


class Reference:
    """Keeps a model's logits on disk, so that the two models are never in memory together."""

    def __init__(self, windows: list[list[int]], logits: Iterator[Tensor]) -> None:
        self.windows = windows
        self._folder = TemporaryDirectory(prefix="vllm-backend-logits-")
        for index, window_logits in enumerate(logits):
            self._file(index).write_bytes(window_logits.numpy().data)

    @classmethod
    def of(cls, llm: LLM, windows: list[list[int]]) -> Self:
        return cls(windows, logits_of(llm, windows, "Scoring the reference"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def compare(self, logits: Iterator[Tensor]) -> Comparison:
        rows: list[Tensor] = []
        predicting: list[bool] = []
        for index, (actual, tokens) in enumerate(zip(logits, self.windows, strict=True)):
            file = str(self._file(index))
            expected = torch.from_file(file, size=actual.numel(), dtype=torch.float32)
            following = torch.tensor([*tokens[1:], 0])[:, None]
            parts = (
                t.split(_ROWS_AT_A_TIME) for t in (actual, expected.view_as(actual), following)
            )
            rows += map(_row_figures, *parts)
            predicting += [True] * (len(tokens) - 1) + [False]
        figures = torch.cat(rows)
        kl, agreement = figures[:, :2].mean(dim=0).tolist()
        perplexity, reference_perplexity = figures[predicting, 2:].mean(dim=0).exp().tolist()
        return Comparison(len(figures), perplexity, reference_perplexity, kl, agreement)

    def _file(self, index: int) -> Path:
        return Path(self._folder.name, str(index))


def _row_figures(actual: Tensor, expected: Tensor, following: Tensor) -> Tensor:
    """The KL, whether the top tokens agree, and each model's surprise at the following token."""
    actual, expected = (each.double().log_softmax(dim=-1) for each in (actual, expected))
    kl = torch.where(expected.isneginf(), 0, expected.exp() * (expected - actual)).sum(dim=-1)
    agree = actual.argmax(dim=-1) == expected.argmax(dim=-1)
    surprises = (-each.gather(1, following)[:, 0] for each in (actual, expected))
    return torch.stack([kl, agree.double(), *surprises], dim=1)
