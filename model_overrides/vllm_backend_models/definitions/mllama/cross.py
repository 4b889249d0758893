"""The gated cross-attention layers, which only the tokens of requests with an image go through.

Tokens before the image's own see its padding tiles too, and skip the MLP. That is how transformers
masks them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import CrossAttention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

from vllm_backend_models.blocks.linear import column_linear, row_linear
from vllm_backend_models.blocks.norm import norm
from vllm_backend_models.decoder import decoder_layer_forward_base
from vllm_backend_models.definitions.builder import LayerBuilder
from vllm_backend_ops import ops


@dataclass(frozen=True)
class _Readers:
    """The step's tokens that have an image, as sequences for the attention op."""

    rows: Tensor
    requests: Tensor
    query_starts: Tensor
    visible: Tensor
    after_image: Tensor


class Images:
    """What the layers need to know of the step's images."""

    def __init__(self, image_token: int) -> None:
        self.layer_name = ""
        self.new_states: Tensor | None = None
        self.readers: _Readers | None = None
        self._image_token = image_token
        self._own_tokens: dict[int, int] = {}  # by the first block of the image's cache

    def begin_step(self, input_ids: Tensor, positions: Tensor, encoded: Sequence[Tensor]) -> None:
        batch = get_forward_context().attn_metadata[self.layer_name]
        self.new_states = torch.cat(list(encoded))[:, :-1].float() if encoded else None
        new, runs = iter(encoded), []
        for request, (begin, end) in enumerate(pairwise(batch.query_start_loc.tolist())):
            if not (padded := int(batch.seq_lens[request])):
                continue
            block = int(batch.block_table_tensor[request, 0])
            if positions[begin] == 0:
                self._own_tokens[block] = int(next(new)[:, -1].count_nonzero())
                image = begin + input_ids[begin:end].tolist().index(self._image_token)
                runs.append((request, range(begin, image), padded, False))
                begin = image
            runs.append((request, range(begin, end), self._own_tokens[block], True))
        # Whose tokens have images changes from step to step, which a graph could not follow.
        batch.replayable &= not runs
        self.readers = _readers(runs) if runs else None


def _readers(runs: list[tuple[int, range, int, bool]]) -> _Readers:
    requests, rows, visible, _ = zip(*runs, strict=True)
    return _Readers(
        torch.tensor([row for run in rows for row in run]),
        torch.tensor(requests),
        torch.tensor([0, *accumulate(map(len, rows))], dtype=torch.int32),
        torch.tensor(visible, dtype=torch.int32),
        torch.tensor([[after] for _, run, _, after in runs for _ in run]),
    )


class ImageAttention(nn.Module):
    def __init__(self, builder: LayerBuilder, config: Any, images: Images) -> None:
        super().__init__()
        width, heads, kv_heads = (
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
        )
        size, prefix = width // heads, f"{builder.prefix}.cross_attn"
        for name, kind, outputs in (
            ("q_proj", ColumnParallelLinear, width),
            ("k_proj", ColumnParallelLinear, kv_heads * size),
            ("v_proj", ColumnParallelLinear, kv_heads * size),
            ("o_proj", RowParallelLinear, width),
        ):
            quant_config = builder.vllm_config.quant_config
            self.add_module(
                name,
                kind(
                    width, outputs, bias=False, quant_config=quant_config, prefix=f"{prefix}.{name}"
                ),
            )
        self.q_norm, self.k_norm = (RMSNorm(size, config.rms_norm_eps) for _ in range(2))
        self.attn = CrossAttention(
            builder.share(heads, "query heads"),
            size,
            size**-0.5,
            num_kv_heads=builder.share(kv_heads, "KV heads"),
            cache_config=builder.vllm_config.cache_config,
            prefix=f"{prefix}.attn",
        )
        for gate in ("cross_attn_attn_gate", "cross_attn_mlp_gate"):
            builder.layer.register_parameter(
                gate, nn.Parameter(torch.empty(1), requires_grad=False)
            )
        self._images, images.layer_name = images, self.attn.layer_name

    def bind_layer(
        self, layer: Any, mlp: Callable[..., Tensor]
    ) -> Callable[[Tensor, Tensor], Tensor]:
        query, key, value = (column_linear(self.get_submodule(f"{part}_proj")) for part in "qkv")
        attend = partial(self._attend, query, key, value, row_linear(self.get_submodule("o_proj")))
        norms = norm(layer.input_layernorm), norm(layer.post_attention_layernorm)
        attention_gate, mlp_gate = (
            gate.float().tanh().item()
            for gate in (layer.cross_attn_attn_gate, layer.cross_attn_mlp_gate)
        )

        def forward(positions: Tensor, hidden_states: Tensor) -> Tensor:
            if (readers := self._images.readers) is None:
                return hidden_states
            read = decoder_layer_forward_base(
                positions,
                hidden_states[readers.rows],
                norms[0],
                partial(attend, readers),
                norms[1],
                mlp,
                attn_join=lambda branch, x: ops.scaled_add(branch, attention_gate, x),
                mlp_join=lambda branch, x: ops.scaled_add(
                    branch * readers.after_image, mlp_gate, x
                ),
            )
            return hidden_states.index_copy(0, readers.rows, read)

        return forward

    def _attend(
        self,
        query: Any,
        key: Any,
        value: Any,
        output: Any,
        readers: _Readers,
        hidden_states: Tensor,
        **_: Any,
    ) -> Tensor:
        cache, size = self.attn.kv_cache, self.attn.head_size
        batch = get_forward_context().attn_metadata[self.attn.layer_name]

        def normed(x: Tensor, by: RMSNorm) -> Tensor:
            return ops.rms_norm(x.view(-1, size), by.weight, by.variance_epsilon).view_as(x)

        if (states := self._images.new_states) is not None:
            ops.cache_write(
                normed(key(states), self.k_norm), value(states), cache, batch.slot_mapping
            )
        sequences = (
            batch.block_table_tensor[readers.requests],
            readers.query_starts,
            readers.visible,
        )
        queries = normed(query(hidden_states), self.q_norm)
        return output(
            ops.paged_attention(queries, cache, *sequences, size**-0.5, prefix_lens=readers.visible)
        )
