from collections.abc import Callable

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_backend_models.blocks.linear import WeightSource
from vllm_backend_models.roles import NotExpressibleError, without_lora
from vllm_backend_ops import ops
from vllm_backend_ops.pauses import between_kernels


def embedding(module: nn.Module, scale: float, places: Tensor) -> Callable[[Tensor], Tensor]:
    """Binds a float32 lookup. It applies `scale` itself, since a module would round the result.

    `places` counts from 0 to the most tokens in a step.
    """
    adapted, module = module, without_lora(module)
    if adapted is not module:
        # Of the modules that scale, vLLM tells its adapters about those that have this attribute.
        unscaled = 1 if hasattr(module, "embed_scale") else scale
        return lambda token_ids: adapted(token_ids).float() * unscaled
    if isinstance(module, nn.Embedding) and scale == 1:
        return lambda token_ids: ops.embedding(token_ids.int(), module.weight)
    if not isinstance(module, VocabParallelEmbedding):
        raise NotExpressibleError(f"{module} is no plain embedding")
    method, whole = module.quant_method, module.tp_size == 1

    def look_up(token_ids: Tensor, rows: Tensor) -> None:
        rows.copy_(VocabParallelEmbedding.forward(module, token_ids))

    def embed(token_ids: Tensor) -> Tensor:
        if whole and isinstance(method, UnquantizedEmbeddingMethod):
            rows = ops.embedding(token_ids.int(), module.weight)
        elif whole and isinstance(method, WeightSource):
            # They pass through the model's dtype, to be the very rows that the module gives.
            rows = method.loaded_weight().rows(token_ids.int(), module.params_dtype)
            rows = ops.embedding(places[: len(rows)], rows)
        else:
            rows = token_ids.new_empty(len(token_ids), module.embedding_dim, dtype=torch.float32)
            between_kernels(look_up, token_ids, rows)
        return rows if scale == 1 else ops.scaled_add(rows, scale)

    return embed
