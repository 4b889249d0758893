"""Mllama's gated cross-attention layers, which only requests with an image go through.

Tokens before the image's own see its padding tiles too, and skip the MLP. That is how transformers
masks them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import CrossAttention as CrossAttentionLayer
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.linear import Linear, column_linear, row_linear
from vllm_backend_models.blocks.norm import Norm, norm
from vllm_backend_models.building.layer import LayerBuilder, place
from vllm_backend_models.decoder import decoder_layer_forward_base
from vllm_backend_models.roles import Binder
from vllm_backend_models.spec import Layer
from vllm_backend_ops import ops
from vllm_backend_ops.contracts.int8_cache import cache_ops

_GATES = "cross_attn_attn_gate", "cross_attn_mlp_gate"


@dataclass(frozen=True)
class ImageRows:
    """The step's tokens that have an image, as sequences for the attention op."""

    rows: Tensor
    requests: Tensor
    query_starts: Tensor
    visible: Tensor
    after_image: Tensor
    new_states: Tensor | None


@dataclass(frozen=True)
class CrossAttention:
    image_token: int

    def build(self, builder: LayerBuilder, heads: int, kv_heads: int) -> None:
        width = builder.config.hidden_size
        size = width // heads
        for part, outputs in {"q": width, "k": kv_heads * size, "v": kv_heads * size}.items():
            builder.linear(ColumnParallelLinear, f"cross_attn.{part}_proj", width, outputs)
        builder.linear(RowParallelLinear, "cross_attn.o_proj", width, width)
        builder.norms(size, "cross_attn.q_norm", "cross_attn.k_norm")
        cache = CrossAttentionLayer(
            builder.share(heads, "query heads"),
            size,
            size**-0.5,
            num_kv_heads=builder.share(kv_heads, "KV heads"),
            cache_config=builder.vllm_config.cache_config,
            prefix=f"{builder.prefix}.cross_attn.attn",
        )
        place(builder.layer, "cross_attn.attn", cache)
        for gate in _GATES:
            place(builder.layer, gate, nn.Parameter(torch.empty(1), requires_grad=False))

    def bind(self, binder: Binder, layer: nn.Module) -> "FusedCrossAttention":
        own: Any = binder.claim(layer, "cross_attn")
        # It is kept on the model, since steps with LoRA are bound apart and see the same images.
        own_tokens = vars(binder.decoder).setdefault("own_image_tokens", {})
        finder = _ImageRowFinder(self.image_token, own.attn.layer_name, own_tokens)
        binder.shared(CrossAttention, lambda: binder.before_step.append(finder))
        query, key, value = map(column_linear, (own.q_proj, own.k_proj, own.v_proj))
        norms = norm(own.q_norm), norm(own.k_norm)
        return FusedCrossAttention(query, key, value, row_linear(own.o_proj), *norms, own.attn)


@dataclass(frozen=True)
class CrossAttentionDecoderLayer(Layer):
    def bind(self, binder: Binder, layer: nn.Module) -> Callable[[Batch, Tensor], Tensor]:
        attend, mlp = self.mixer.bind(binder, layer), self.feed_forward.bind(binder, layer)
        paths = filter(None, (self.input_norm, self.post_norm))
        norms = [norm(binder.claim(layer, path)) for path in paths]
        binder.claim(layer, "")  # The gates are its own parameters.
        attention_gate, mlp_gate = (layer.get_parameter(n).float().tanh().item() for n in _GATES)

        def forward(batch: Batch, hidden_states: Tensor) -> Tensor:
            if (image := batch.image_rows) is None:
                return hidden_states
            read = decoder_layer_forward_base(
                batch,
                hidden_states[image.rows],
                norms[0],
                attend,
                norms[1],
                mlp,
                position_name="batch",
                attn_join=lambda branch, x: ops.scaled_add(branch, attention_gate, x),
                mlp_join=lambda branch, x: ops.scaled_add(branch * image.after_image, mlp_gate, x),
            )
            return hidden_states.index_copy(0, image.rows, read)

        return forward


@dataclass(frozen=True)
class FusedCrossAttention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    query_norm: Norm
    key_norm: Norm
    layer: CrossAttentionLayer
    int8_input: None = None

    def __call__(self, batch: Batch, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        cache, size = self.layer.kv_cache, self.layer.head_size
        pages, image = batch.pages[self.layer.layer_name], batch.image_rows

        def normed(x: Tensor, by: Any) -> Tensor:
            return by(x.view(-1, size)).view_as(x)

        if (states := image.new_states) is not None:
            keys = normed(self.key(states), self.key_norm)
            cache_ops(cache).write(keys, self.value(states), cache, pages.slot_mapping)
        sequences = pages.block_table_tensor[image.requests], image.query_starts, image.visible
        queries = normed(self.query(hidden_states), self.query_norm)
        attend = cache_ops(cache).attend
        return self.output(
            attend(queries, cache, *sequences, size**-0.5, prefix_lens=image.visible)
        )


@dataclass(frozen=True)
class _ImageRowFinder:
    image_token: int
    layer_name: str
    own_tokens: dict[int, int]
    """How many of each cached image's tokens are no padding, by the image's first block."""

    def __call__(self, batch: Batch) -> Batch:
        pages, encoded = batch.pages[self.layer_name], batch.encoder_outputs
        new, runs = iter(encoded), []
        for request, (begin, end) in enumerate(pairwise(pages.query_start_loc.tolist())):
            if not (padded := int(pages.seq_lens[request])):
                continue
            block = int(pages.block_table_tensor[request, 0])
            if batch.positions[begin] == 0 and batch.token_ids is not None:
                self.own_tokens[block] = int(next(new)[:, -1].count_nonzero())
                image = begin + batch.token_ids[begin:end].tolist().index(self.image_token)
                runs.append((request, range(begin, image), padded, False))
                begin = image
            runs.append((request, range(begin, end), self.own_tokens[block], True))
        if not runs:
            return batch
        requests, rows, visible, _ = zip(*runs, strict=True)
        with batch.positions.device:
            image_rows = ImageRows(
                torch.tensor([row for run in rows for row in run]),
                torch.tensor(requests),
                torch.tensor([0, *accumulate(map(len, rows))], dtype=torch.int32),
                torch.tensor(visible, dtype=torch.int32),
                torch.tensor([[after] for _, run, _, after in runs for _ in run]),
                torch.cat(list(encoded))[:, :-1].float() if encoded else None,
            )
        # Whose tokens have images changes from step to step, which a graph could not follow.
        return replace(batch, image_rows=image_rows, replayable=False)
