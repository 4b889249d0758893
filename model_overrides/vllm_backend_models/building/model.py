"""What surrounds the layers: the embedding, the last norm and the head, each on its own stage."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import SupportsLoRA, SupportsPP
from vllm.model_executor.models.utils import (
    PPMissingLayer,
    maybe_prefix,
)
from vllm.sequence import IntermediateTensors

from vllm_backend_models.building.layer import LayerBuilder, place
from vllm_backend_models.building.spec_model import SpecModel
from vllm_backend_models.experts import Experts
from vllm_backend_models.sharing_groups import share_factor, stage_layers


class DefinedModel(SpecModel, SupportsLoRA, SupportsPP):
    """A decoder that the plugin builds from its family's specs."""

    norm_class: ClassVar[type] = RMSNorm
    head: ClassVar[str] = "lm_head"
    input_only_tokens: ClassVar[int] = 0
    """Rows that the embedding has beyond the vocabulary."""
    packed_modules_mapping: ClassVar = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }
    lora_packing: ClassVar[dict[str, list[str]]] = {}
    """Where adapters name a fused linear's parts otherwise than `packed_modules_mapping` does."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_text_config
        family, stages, count = self.family, get_pp_group(), config.num_hidden_layers
        self.here = stage_layers(
            count, share_factor(config), stages.rank_in_group, stages.world_size
        )
        inner, last = maybe_prefix(prefix, family.decoder), self.here.stop == count
        self.without_lora = list(family.encoders)
        """Names the modules that see only some of a step's tokens, which LoRA cannot follow."""
        if not self.input_only_tokens:
            kinds = {family.embedding: "input_embeddings", self.head: "output_embeddings"}
            self.embedding_modules = kinds

        def layer(index: int) -> nn.Module:
            spec, path = family.layer(config, index), f"{family.decoder}.{family.layers}.{index}"
            builder = LayerBuilder(vllm_config, spec, prefix, path, self.norm_class)
            if isinstance(spec.feed_forward, Experts):
                self.without_lora.append(f"{path}.{spec.feed_forward.path}")
            self.build_layer(builder, index)
            return builder.layer

        shape = config.vocab_size, config.hidden_size
        embedding, norm, head = PPMissingLayer(), PPMissingLayer(), PPMissingLayer()
        if self.here.start == 0 or (last and config.tie_word_embeddings):
            embedding = VocabParallelEmbedding(
                shape[0] + self.input_only_tokens, shape[1], prefix=f"{inner}.{family.embedding}"
            )
        layers = nn.ModuleList(
            layer(i) if i in self.here else PPMissingLayer() for i in range(count)
        )
        if last:
            norm = self.norm_class(config.hidden_size, config.rms_norm_eps)
            name = maybe_prefix(prefix, self.head)
            head = ParallelLMHead(*shape, quant_config=vllm_config.quant_config, prefix=name)
            head = head.tie_weights(embedding) if config.tie_word_embeddings else head
        place(self, f"{family.decoder}.{family.embedding}", embedding)
        place(self, f"{family.decoder}.{family.layers}", layers)
        place(self, f"{family.decoder}.{family.final_norm}", norm)
        place(self, self.head, head)  # last: vLLM loads a tied weight under its first name
        soft_cap = getattr(config, "logits_soft_cap", None)
        self.logits_processor = LogitsProcessor(config.vocab_size, soft_cap=soft_cap)

    def build_layer(self, builder: LayerBuilder, index: int) -> None:
        """Adds a layer's mixer and feed-forward. The builder has added its two norms."""
        raise NotImplementedError

    def lora_outputs(self, name: str, lora_b: Tensor) -> Tensor:
        """Puts the rows of an adapter's second matrix in the order of the module's outputs."""
        return lora_b

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        table = self.get_submodule(f"{self.family.decoder}.{self.family.embedding}")
        return table(input_ids) * self.family.embedding_scale(self.config)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        """Stands in until the forward is patched, which decides what travels between stages."""
        return IntermediateTensors({})

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits_processor(self.get_submodule(self.head), hidden_states)
