from collections.abc import Callable

from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_backend_ops import ops


def embedding(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """In float32. A table that is split, or that does more than look up, keeps its own forward."""
    if (
        type(module).forward is VocabParallelEmbedding.forward
        and module.tp_size == 1
        and isinstance(module.quant_method, UnquantizedEmbeddingMethod)
    ):
        table = module.get_parameter("weight")
        return lambda token_ids: ops.embedding(token_ids.int(), table)
    return lambda token_ids: module(token_ids).float()
