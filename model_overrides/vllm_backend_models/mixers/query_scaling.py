"""Llama 4's scaling of queries, which sharpens attention as the context grows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from vllm_backend_models.batch import Batch
from vllm_backend_models.roles import Binder
from vllm_backend_ops import ops


@dataclass(frozen=True)
class QueryScaling:
    """Multiplies a query by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """Reads Mistral's `llama_4_scaling`, or else transformers' keys in `rope_parameters`."""
        if own := getattr(config, "llama_4_scaling", None):
            return cls(own["beta"], own["original_max_position_embeddings"])
        rope = getattr(config, "rope_parameters", None) or {}
        beta = rope.get("llama_4_scaling_beta")
        return cls(beta, rope["original_max_position_embeddings"]) if beta else None

    def bind(self, binder: Binder) -> Callable[[Tensor], Tensor]:
        return binder.shared(self, lambda: self._scaler(binder))

    def _scaler(self, binder: Binder) -> Callable[[Tensor], Tensor]:
        options: Any = {"dtype": torch.float32, "device": next(binder.decoder.parameters()).device}
        periods = torch.arange(binder.max_positions // self.period + 1, **options)
        by_period = 1 + self.beta * periods.log1p()
        scales = torch.ones(binder.max_step_tokens, 1, 1, **options)

        def look_up(batch: Batch) -> Batch:
            scales[: len(batch.positions), 0, 0] = by_period[batch.positions // self.period]
            return batch

        binder.before_step.append(look_up)
        return lambda query: ops.gate(query[:, None], scales[: len(query)], "none")
