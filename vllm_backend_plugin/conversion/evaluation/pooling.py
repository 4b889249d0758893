"""Measures how far one engine's embeddings or scores are from another's."""

from collections.abc import Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm
from vllm import LLM

from vllm_backend_errors import RefusalError


def pool_each(llm: LLM, passages: list[list[int]], title: str) -> Generator[Tensor, None, None]:
    """Yields each passage's output as rows: one for the passage, or one for each token."""
    with tqdm(desc=title, total=sum(map(len, passages)), unit="token", smoothing=0) as progress:
        for tokens in passages:
            prompt = {"prompt_token_ids": tokens}
            (result,) = llm.encode(prompt, pooling_task=llm.pooling_task, use_tqdm=False)
            progress.update(len(tokens))
            yield torch.atleast_2d(result.outputs.data).double()


@dataclass(frozen=True)
class EmbeddingComparison:
    tokens: int
    passages: int
    least_cosine: float


@dataclass(frozen=True)
class ScoreComparison:
    tokens: int
    passages: int
    largest_change: float


class PooledReference(AbstractContextManager["PooledReference"]):
    def __init__(self, llm: LLM, passages: list[list[int]]) -> None:
        self._passages = passages
        self._expected = torch.cat([*pool_each(llm, passages, "Scoring the reference")])
        self.is_finite = bool(self._expected.isfinite().all())

    def __exit__(self, *_: object) -> None:
        return None

    def measure(self, llm: LLM, title: str) -> EmbeddingComparison | ScoreComparison:
        actual = torch.cat([*pool_each(llm, self._passages, title)])
        if actual.shape != self._expected.shape:
            raise RefusalError(
                "The two models' outputs differ in size. Name its float model as the reference."
            )
        counts = sum(map(len, self._passages)), len(self._passages)
        if llm.pooling_task.endswith("classify"):
            return ScoreComparison(*counts, (actual - self._expected).abs().max().item())
        cosines = functional.cosine_similarity(actual, self._expected)
        return EmbeddingComparison(*counts, cosines.min().item())
