"""Turns the states of each passage's tokens into its embedding, as sentence-transformers does."""

from collections.abc import Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.config import ModelConfig
from vllm.model_executor.layers.pooler import Pooler
from vllm.model_executor.layers.pooler.seqwise import CLSPool, LastPool, MeanPool

from vllm_backend_errors import RefusalError
from vllm_backend_ops.registry import active_device
from vllm_backend_plugin.weights.sources.sentence_transformers.files import MODULES, SideFiles
from vllm_backend_plugin.weights.sources.sentence_transformers.modules import MODES, load_layer
from vllm_backend_plugin.weights.sources.sentence_transformers.pipeline import (
    PROMPT_LENGTH,
    Embedding,
    pipeline_of,
)


class PipelinePooler(Pooler):
    """Pools one passage at a time, so that an embedding is the same bits in any batch."""

    def __init__(self, files: SideFiles, embedding: Embedding) -> None:
        super().__init__()
        self.embedding = embedding
        self.layers = nn.Sequential(*(load_layer(files, each) for each in embedding.layers))

    def get_supported_tasks(self) -> Set[str]:
        return {"embed"}

    def forward(self, hidden_states: Tensor, pooling_metadata: Any) -> list[Tensor | None]:
        cursor = pooling_metadata.get_pooling_cursor()
        chunks = hidden_states.split(cursor.num_scheduled_tokens_cpu.tolist())
        outputs: list[Tensor | None] = []
        for chunk, params, state, finished in zip(
            chunks,
            pooling_metadata.pooling_params,
            pooling_metadata.pooling_states,
            cursor.get_finished_mask(),
            strict=True,
        ):
            earlier = state.hidden_states_cache
            if finished:
                states = torch.cat([*earlier, chunk]) if earlier else chunk
                outputs.append(self._embed(states, params))
                state.clean()
                continue
            if self.embedding.pooling.needs_every_token:
                earlier.append(chunk.clone())  # The next step writes over it.
            outputs.append(None)
        return outputs

    def _embed(self, states: Tensor, params: Any) -> Tensor:
        pooling = self.embedding.pooling
        if pooling.needs_every_token:
            first = (params.extra_kwargs or {}).get(PROMPT_LENGTH, 0)
        else:
            first = len(states) - 1
        states = states[first:].float()
        vector = self.layers(torch.cat([MODES[mode](states, first) for mode in pooling.modes]))
        # A request's dimensions are cut before normalizing, and the checkpoint's after it.
        vector = vector[: params.dimensions]
        if params.use_activation:
            vector = functional.normalize(vector, dim=-1)
        return vector[: params.dimensions or self.embedding.truncate_dim]


def install_pooler(model: Any, config: ModelConfig) -> None:
    """Replaces vLLM's usual pooler. A model for which vLLM has written one of its own keeps it."""
    pipeline = pipeline_of(config)
    poolers = getattr(getattr(model, "pooler", None), "poolers_by_task", {})
    usual = type(getattr(poolers.get("embed"), "pooling", None)) in (CLSPool, LastPool, MeanPool)
    if not (usual and pipeline and pipeline.embedding):
        return
    pooler = PipelinePooler(SideFiles(config.model, config.revision), pipeline.embedding)
    width = config.get_hidden_size() * len(pipeline.embedding.pooling.modes)
    try:
        pooler.layers(torch.zeros(width))
    except RuntimeError:
        raise RefusalError(
            f"The layers in {config.model}/{MODULES} do not fit a pooled vector of {width} values, "
            "or one another. Correct their sizes, or the pooling."
        ) from None
    poolers["embed"] = pooler.to(active_device())
