"""What draft models and heads share: each draft takes them a step, which must be worth its time."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vllm_backend_models.batch import Batch
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_ops import ops
from vllm_backend_ops.hooks import Recorder
from vllm_backend_plugin.engine.speculation.budget import Budget, StepCosts
from vllm_backend_plugin.engine.speculation.draft_cache import DraftCache, Run
from vllm_backend_plugin.engine.speculation.drafter import Drafter, Guesses
from vllm_backend_plugin.runtime.sampler import Sampler
from vllm_backend_plugin.runtime.step import Step, StepRequest

_GRADES, _USUAL_ACCEPTANCE = 10, 0.7


class Drawn(NamedTuple):
    """What a step gives for each of its runs."""

    tokens: np.ndarray
    grades: np.ndarray
    states: Tensor


class SteppingDrafter(Drafter):
    """A draft's grade is the probability that the drafter gave it."""

    _costs: StepCosts

    def __init__(
        self, states: Any, decoder: FusedDecoder, cache: DraftCache, recorder: Recorder | None
    ) -> None:
        super().__init__(states, priors=np.linspace(0.3, 0.95, _GRADES))
        self.cache, self._decoder, self._step = cache, decoder, Step(recorder)

    @abstractmethod
    def warm_up(self, served: Any, tables: Any) -> None:
        """Allocates its cache, as `DraftCache.allocate` does, and times its steps."""

    def promise(self, budget: Budget, most: int) -> float:
        chances = np.full(most, self._acceptance.overall(_USUAL_ACCEPTANCE)).cumprod()
        return float(budget.worth(chances, float(self._costs(1))))

    def _draw(
        self, runs: Sequence[Run], batch: Batch, sampler: Sampler, positions: np.ndarray
    ) -> Drawn:
        """Draws a token after each run, as the model will at these `positions`."""
        last = np.cumsum([len(run.tokens) for run in runs]) - 1
        sampler.set_rows(np.array([run.row for run in runs]), last, positions)
        result = self._step(self._decoder, batch, StepRequest(sampler, has_drafts=True))
        tokens, logits = result.tokens, result.logits
        if tokens is None or logits is None:
            inputs = {
                name: x.to(result.hidden_states.device) for name, x in sampler.inputs().items()
            }
            tokens, logits = sampler(result.hidden_states, inputs)
        logprobs = ops.token_logprobs(logits, tokens[:, None].to(logits.device))
        chances = np.exp(logprobs.cpu().numpy()[:, 0])
        grades = np.minimum(np.nan_to_num(chances) * _GRADES, _GRADES - 1)
        return Drawn(tokens.cpu().numpy(), grades, result.hidden_states[last])

    def _worth_a_step(
        self, guesses: Guesses, depth: int, allowed: np.ndarray, budget: Budget, seconds: float
    ) -> list[int]:
        """Lists the requests for which a draft at `depth` is likely to gain more than it costs."""
        chances = self._chances(guesses)
        _, rate_without = budget.best(chances, seconds)
        so_far = chances[:, depth - 1] if depth else 1
        chances[:, depth] = allowed * so_far * self._acceptance.overall(_USUAL_ACCEPTANCE)
        chosen = np.flatnonzero(budget.best(chances, seconds)[0] > depth)
        _, rate = budget.best(chances, seconds + float(self._costs(len(chosen))))
        return chosen.tolist() if rate > rate_without else []
