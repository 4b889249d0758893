"""How a router's logits become each token's experts and their weights."""

from typing import NamedTuple

from torch import Tensor

from vllm_backend_ops import ops


class Routing(NamedTuple):
    """Chooses experts from a router's logits. The fields are `grouped_route`'s arguments."""

    top_k: int
    renormalize: bool
    scoring: str = "softmax"
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    scales: Tensor | None = None

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        plain = self.scoring == "softmax" and self.groups == self.top_groups
        if plain and self.bias is None and self.scales is None:
            return ops.route(logits, self.top_k, self.renormalize)
        return ops.grouped_route(logits, *self)
