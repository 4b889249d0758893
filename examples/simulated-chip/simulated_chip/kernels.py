"""The chip's kernels. Each runs its op's reference on the chip, so the host never waits for one.

Tokens are taken one at a time, which makes each one's results the same bits in any batch.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from simulated_chip import core
from vllm_backend_ops.op import OPS

_LEFT_OUT = "sum_ranks", "gather_ranks", "pack_int8_weight"
_FOR_EACH_TOKEN = {
    *("x", "x_scales", "x_zeros", "residual", "other", "gates", "first", "second"),
    *("query", "key", "value", "positions", "time_steps", "write_gates"),
    *("input_gate", "recurrent_gate", "output_gate", "expert_ids", "expert_weights"),
    *("logits", "temperatures", "seeds", "token_ids", "top_k", "top_p", "min_p", "slots"),
}
_FOR_EACH_SEQUENCE = "slots", "block_table"

Arguments = dict[str, Any]


@cache
def kernels() -> dict[str, Callable[..., Any]]:
    return {name: _kernel(op.reference) for name, op in OPS.items() if name not in _LEFT_OUT}


def _kernel(reference: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(reference)

    @wraps(reference)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return core.run(partial(_by_token, reference), signature.bind(*args, **kwargs).arguments)

    return kernel


def _by_token(reference: Callable[..., Any], given: Arguments) -> Any:
    results = [reference(**each) for each in [*_tokens(given)] or [given]]
    if isinstance(results[0], tuple):
        return tuple(map(torch.cat, zip(*results, strict=True)))
    return None if results[0] is None else torch.cat(results)


def _tokens(given: Arguments) -> Iterator[Arguments]:
    """Yields each token's arguments; or none, where tokens see later ones."""
    if any(given.get(name) is not None for name in ("prefix_lens", "lookaheads", "biases")):
        return
    rows = {k: v for k, v in given.items() if k in _FOR_EACH_TOKEN and isinstance(v, Tensor)}
    if "query_starts" not in given:
        for token in range(len(next(iter(rows.values())))):
            yield given | {name: each[token : token + 1] for name, each in rows.items()}
        return
    for index, (begin, end) in enumerate(pairwise(given["query_starts"].tolist())):
        own = {name: given[name][index : index + 1] for name in _FOR_EACH_SEQUENCE if name in given}
        own["query_starts"] = torch.tensor([0, 1], dtype=torch.int32)
        for token in range(begin, end):
            own["seq_lens"] = given["seq_lens"][index : index + 1] - (end - 1 - token)
            yield given | {name: each[token : token + 1] for name, each in rows.items()} | own
