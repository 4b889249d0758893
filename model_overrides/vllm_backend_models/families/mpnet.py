"""MPNet, which is RoBERTa with a bias for each distance in its attention, shared by all layers."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.models.interfaces import SupportsCrossEncoding
from vllm.model_executor.models.utils import WeightsMapper

from vllm_backend_models.blocks.summed_embeddings import SummedEmbeddings
from vllm_backend_models.building.encoder import DefinedEncoder
from vllm_backend_models.building.layer import place
from vllm_backend_models.families import bert
from vllm_backend_models.mixers.attention import FusedAttention
from vllm_backend_models.mixers.encoder_attention import EncoderAttention
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_models.spec import Family, Layer

_HEADS = "Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"
_TABLE = "encoder.relative_attention_bias"
# Each direction has 16 buckets. The nearest 8 distances have one each, and the others share the
# rest on a logarithmic scale, which ends at 128. transformers takes none of these from the config.
_BUCKETS, _EXACT, _FARTHEST = 16, 8, 128


def _biases(binder: Binder) -> Tensor:
    """Returns this rank's heads' biases, for each distance from a query to a key."""
    offsets = torch.arange(1 - binder.max_positions, binder.max_positions)
    distances, ranks = offsets.abs(), get_tp_group()
    share = (distances.clamp(min=_EXACT) / _EXACT).log() / math.log(_FARTHEST / _EXACT)
    far = (_EXACT + (share * (_BUCKETS - _EXACT)).long()).clamp(max=_BUCKETS - 1)
    buckets = torch.where(distances < _EXACT, distances, far) + _BUCKETS * (offsets > 0)
    table: Any = binder.claim(binder.decoder, _TABLE).weight
    return table[buckets].T.chunk(ranks.world_size)[ranks.rank_in_group].float().contiguous()


@dataclass(frozen=True)
class _BiasedAttention(EncoderAttention):
    def bind(self, binder: Binder, layer: nn.Module) -> FusedAttention:
        fused = super().bind(binder, layer)
        if fused.scoring is None:
            raise NotExpressibleError("this platform's attention takes no biases")
        biases = binder.shared(_TABLE, lambda: _biases(binder))
        return replace(fused, scoring=fused.scoring._replace(relative_biases=biases))


def _layer(config: Any, index: int) -> Layer:
    attention = _BiasedAttention("attention.attn", output="o", rotary=None)
    return replace(
        bert.FAMILY.layer(config, index), mixer=attention, post_norm="attention.LayerNorm"
    )


FAMILY = Family(
    "MPNet",
    architectures=tuple(f"MPNet{head}" for head in _HEADS),
    layer=_layer,
    decoder="mpnet",
    summed_embeddings=SummedEmbeddings(types=None, after_padding=True),
    layers="encoder.layer",
    final_norm=None,
    definition=f"{__name__}:MpNetEncoder",
    reranker_definition=f"{__name__}:MpNetReranker",
)


class MpNetEncoder(DefinedEncoder):
    family = FAMILY
    sequence_head = "classifier.dense", torch.tanh, "classifier.out_proj"
    packed_modules_mapping: ClassVar = {"qkv_proj": ["q", "k", "v"]}
    hf_to_vllm_mapper: ClassVar = WeightsMapper(
        orig_to_new_substr={"position_ids": None, "pooler.": None},
        orig_to_new_prefix={
            "embeddings.": "mpnet.embeddings.",
            "encoder.": "mpnet.encoder.",
            "lm_head.": None,
        },
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        sizes = self.config.relative_attention_num_buckets, self.config.num_attention_heads
        place(self, f"mpnet.{_TABLE}", nn.Embedding(*sizes, dtype=torch.float32))


class MpNetReranker(MpNetEncoder, SupportsCrossEncoding):
    """Scores a pair of texts as one passage."""
