"""A text encoder in the manner of BERT, with the head that its architecture names."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import EncoderOnlyAttention
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.layers.pooler.tokwise import pooler_for_token_classify
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.interfaces import SupportsQuant
from vllm.model_executor.models.interfaces_base import attn_type, default_pooling_type

from vllm_backend_models.building.layer import LayerBuilder, place
from vllm_backend_models.building.spec_model import NamedTensors, SpecModel


@attn_type("encoder_only")
@default_pooling_type(seq_pooling_type="CLS", tok_pooling_type="ALL")
class DefinedEncoder(SpecModel, SupportsQuant):
    """An encoder that the plugin builds. Its config has the keys of BERT's."""

    is_pooling_model = True
    sequence_head: ClassVar[tuple[str, Callable[[Tensor], Tensor], str]]
    """The two linears that classify a passage, and the activation between them."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_text_config
        family, width, layers = self.family, config.hidden_size, nn.ModuleList()
        tables: Any = family.summed_embeddings
        parts = {
            tables.tokens: VocabParallelEmbedding(config.vocab_size, width),
            tables.positions: VocabParallelEmbedding(config.max_position_embeddings, width),
            tables.norm: nn.LayerNorm(width, config.layer_norm_eps),
        }
        for path, part in parts.items():
            place(self, f"{family.decoder}.{tables.path}.{path}", part)
        self.get_submodule(f"{family.decoder}.{tables.path}").padding_idx = config.pad_token_id
        for index, spec in enumerate(family.layer_specs(config)):
            path = f"{family.decoder}.{family.layers}.{index}"
            layers.append(_build_layer(LayerBuilder(vllm_config, spec, prefix, path, nn.LayerNorm)))
        place(self, f"{family.decoder}.{family.layers}", layers)
        self.pooler = self._build_head(vllm_config.model_config)

    def _build_head(self, model: Any) -> nn.Module:
        def linear(path: str, outputs: int) -> nn.Module:
            place(self, path, nn.Linear(self.config.hidden_size, outputs, dtype=model.head_dtype))
            return self.get_submodule(path)

        options, architecture = model.pooler_config, self.config.architectures[0]
        # The functions keep the pooler from holding a head's weights under a second name.
        if architecture.endswith("ForTokenClassification"):
            labels = linear("classifier", self.config.num_labels)
            return pooler_for_token_classify(options, classifier=lambda x: labels(x))
        if architecture.endswith("ForSequenceClassification"):
            first, activation, last = self.sequence_head
            inner = linear(first, self.config.hidden_size)
            labels = linear(last, self.config.num_labels)
            return DispatchPooler.for_seq_cls(
                options, classifier=lambda x: labels(activation(inner(x)))
            )
        return DispatchPooler.for_embedding(options)

    def load_weights(self, weights: NamedTensors) -> set[str]:
        return super().load_weights(self.hf_to_vllm_mapper.apply(weights))

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        tables: Any = self.family.summed_embeddings
        return self.get_submodule(f"{self.family.decoder}.{tables.path}.{tables.tokens}")(input_ids)


def _build_layer(builder: LayerBuilder) -> nn.Module:
    spec: Any = builder.spec
    config, mixer = builder.config, spec.mixer
    width, heads = config.hidden_size, config.num_attention_heads
    size, path = width // heads, f"{mixer.path}.{mixer.layer}"
    attention = EncoderOnlyAttention(
        builder.share(heads, "heads"),
        size,
        size**-0.5,
        cache_config=builder.vllm_config.cache_config,
        prefix=f"{builder.prefix}.{path}",
    )
    place(builder.layer, path, attention)
    builder.linear(QKVParallelLinear, f"{mixer.path}.{mixer.qkv}", width, size, heads, bias=True)
    builder.linear(RowParallelLinear, f"{mixer.path}.{mixer.output}", width, width, bias=True)
    builder.feed_forward(config.intermediate_size, bias=True)
    builder.norms(width, spec.ending.path)
    return builder.layer
