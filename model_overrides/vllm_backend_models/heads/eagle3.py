"""EAGLE3, a head that takes the states of several of the model's layers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.embedding import embedding as bind_embedding
from vllm_backend_models.blocks.linear import replicated_linear
from vllm_backend_models.blocks.norm import NoNorm, norm
from vllm_backend_models.decoder import Embedding
from vllm_backend_models.heads.fused import FusedHead, Transform, head_decoder, side_by_side
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_models.spec import Attention, Layer, Mlp
from vllm_backend_ops import ops


def bind_eagle3(binder: Binder, embedding: Embedding, served_config: Any) -> FusedHead:
    """Binds vLLM's EAGLE3 model, which is the binder's decoder."""
    model: Any = binder.decoder
    config, inner = model.config, model.model
    if len(inner.layers) != 1 or not inner.use_aux_hidden_state:
        raise NotExpressibleError("it is not one layer on the states of several")
    (module,) = inner.layers
    if getattr(model, "has_own_embed_tokens", False):
        embedding = bind_embedding(inner.embed_tokens, 1, binder.rows)
    elif config.hidden_size != served_config.hidden_size:
        raise NotExpressibleError("it takes the embeddings of a model with other sizes")
    head_norms = ("q_norm", "k_norm") if hasattr(module.self_attn, "q_norm") else None
    spec = Layer(Attention(head_norms=head_norms), Mlp(config.hidden_act), input_norm=None)
    layer = spec.bind(binder, module)
    embedding_norm = norm(binder.claim(module, "input_layernorm"))
    state_norm = norm(binder.claim(module, "hidden_norm"))
    final_norm, from_model = norm(binder.claim(inner, "norm")), _combination(inner)
    keeps_normed_state = getattr(config, "norm_before_residual", False)

    def attention_input(batch: Batch, embedded: Tensor) -> tuple[Tensor, Any]:
        normed = state_norm(state := batch.layer_inputs[0])
        residual = normed if keeps_normed_state else state
        return side_by_side(embedding_norm(embedded), normed), residual

    def run_layer(batch: Batch, embedded: Tensor) -> Tensor:
        joined, residual = attention_input(batch, embedded)
        return replace(layer, input_norm=_Given(joined))(batch, residual)

    def write_cache(batch: Batch) -> None:
        layer.write_cache(batch, attention_input(batch, embedding(batch.token_ids))[0])  # type: ignore[arg-type]

    # The state that it feeds back is usually the one before its last norm.
    state_end, logits_norm = (final_norm, NoNorm()) if inner.norm_output else (NoNorm(), final_norm)
    token_ids = torch.arange(config.draft_vocab_size)
    if (offsets := model.draft_id_to_target_id) is not None:
        token_ids += offsets
    if not 0 <= token_ids.min() <= token_ids.max() < served_config.vocab_size:
        raise NotExpressibleError("it drafts tokens that the model does not have")
    return FusedHead(
        head_decoder(binder, config, embedding, [run_layer], state_end),
        write_cache,
        _tapped_layers(config, inner, served_config),
        from_model,
        logits_norm=logits_norm,
        lm_head=model.lm_head,
        token_ids=None if offsets is None else token_ids,
    )


class _Given(NoNorm):
    """Stands in for a layer's first norm, where its mixer does not take the normed residual."""

    def __init__(self, value: Tensor) -> None:
        self._value = value

    def __call__(self, x: Tensor) -> Tensor:
        return self._value


def _combination(inner: Any) -> Transform:
    """Binds the projection from the tapped states to one, with any norm before it."""
    project = replicated_linear(inner.fc)
    whole: Any = norm(inner.input_norm) if inner.input_norm else NoNorm()
    if not inner.fc_norm:
        return lambda states: project(whole(states))
    weights = torch.stack([each.weight for each in inner.fc_norm])
    eps = inner.fc_norm[0].variance_epsilon
    return lambda x: project(ops.head_norm(whole(x).view(-1, *weights.shape), weights, eps))


def _tapped_layers(config: Any, inner: Any, served: Any) -> tuple[int, ...]:
    key, count = "eagle_aux_hidden_state_layer_ids", served.num_hidden_layers
    named = getattr(config, key, None) or (getattr(config, "eagle_config", None) or {}).get(key)
    layers = sorted(set(named or (2, count // 2, count - 3)))
    fits = inner.fc.input_size == len(layers) * served.hidden_size
    if not (fits and 0 <= layers[0] <= layers[-1] <= count):
        raise NotExpressibleError("it takes the states of a model with other sizes")
    return tuple(layers)
