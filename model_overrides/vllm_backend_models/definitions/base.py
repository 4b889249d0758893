"""What surrounds the layers: the embedding, the last norm and the head, each on its own stage."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import SupportsPP
from vllm.model_executor.models.utils import PPMissingLayer, maybe_prefix
from vllm.sequence import IntermediateTensors


def holding(**children: nn.Module) -> nn.Module:
    return nn.ModuleDict(children)


class DefinedModel(nn.Module, SupportsPP):
    def __init__(
        self,
        vllm_config: VllmConfig,
        prefix: str,
        here: range,
        layer: Callable[[int, str], nn.Module],
    ) -> None:
        """`layer(index, prefix of the layers)` builds each of the layers that are `here`."""
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        shape, count = (config.vocab_size, config.hidden_size), config.num_hidden_layers
        inner, last = maybe_prefix(prefix, "model"), here.stop == count

        embedding, norm, head = PPMissingLayer(), PPMissingLayer(), PPMissingLayer()
        if here.start == 0 or (last and config.tie_word_embeddings):
            embedding = VocabParallelEmbedding(*shape, prefix=f"{inner}.embed_tokens")
        layers = [
            layer(i, f"{inner}.layers") if i in here else PPMissingLayer() for i in range(count)
        ]
        if last:
            norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
            head = ParallelLMHead(
                *shape,
                quant_config=vllm_config.quant_config,
                prefix=maybe_prefix(prefix, "lm_head"),
            )
            head = head.tie_weights(embedding) if config.tie_word_embeddings else head
        self.model = holding(embed_tokens=embedding, layers=nn.ModuleList(layers), norm=norm)
        self.lm_head = head  # after the embedding: vLLM loads a tied weight under its first name
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.get_submodule("embed_tokens")(input_ids)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        raise RuntimeError(f"{type(self).__name__} has no forward until patch_model gives it one.")

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        """What travels between stages depends on the forward, and is patched with it."""
        return IntermediateTensors({})

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)
