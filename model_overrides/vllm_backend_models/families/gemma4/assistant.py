"""Gemma4's assistant, a drafting head that attends to the model's own keys and values."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.linear import column_linear, row_linear
from vllm_backend_models.blocks.norm import norm
from vllm_backend_models.decoder import Embedding
from vllm_backend_models.families.gemma4 import layer_spec
from vllm_backend_models.heads.fused import FusedHead, Transform, head_decoder, side_by_side
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_ops.pauses import between_kernels


def bind_assistant(binder: Binder, embedding: Embedding, served_config: Any) -> FusedHead:
    """Binds vLLM's model of the assistant, which is the binder's decoder."""
    model: Any = binder.decoder
    if model.config.model_type != "gemma4_mtp":
        raise NotExpressibleError("it is no assistant of Gemma4")
    inner, config = model.model, model.model.config
    if inner.backbone_hidden_size != served_config.hidden_size:
        raise NotExpressibleError("it takes the states of a model with other sizes")
    _name_shared_layers(inner, served_config)
    projection = column_linear(inner.pre_projection)

    def project(batch: Batch, embedded: Tensor) -> Tensor:
        return projection(side_by_side(embedded, batch.layer_inputs[0]))

    spec = layer_spec(config, 0, shares_kv=True)
    layers = [project, *(spec.bind(binder, each) for each in inner.layers)]
    return FusedHead(
        head_decoder(binder, config, embedding, layers, norm(inner.norm)),
        write_cache=None,
        to_next=row_linear(inner.post_projection),
        lm_head=model.lm_head,
        own_logits=model.masked_embedding and _clustered_logits(model),
    )


def _name_shared_layers(assistant: Any, served: Any) -> None:
    """Points each layer at the model's last one of its kind with a cache. vLLM 0.35 does not."""
    own = [each.self_attn.attn for each in assistant.layers]
    everyone = get_current_vllm_config().compilation_config.static_forward_context
    names = [name for name, layer in everyone.items() if layer not in own]
    owners = served.layer_types[: len(served.layer_types) - served.num_kv_shared_layers]
    last = {kind: f".layers.{index}.self_attn.attn" for index, kind in enumerate(owners)}
    for layer, kind in zip(own, assistant.config.layer_types, strict=True):
        if layer.kv_sharing_target_layer_name is None:
            layer.kv_sharing_target_layer_name = next(x for x in names if x.endswith(last[kind]))


def _clustered_logits(model: Any) -> Transform:
    """Scores only the tokens of the nearest centroids' clusters, as the small assistants do."""
    head, table = model.masked_embedding, model._get_full_lm_head_weight()
    centroids = head.centroids.weight.float()
    clusters = head.token_ordering.view(len(centroids), -1)

    def score(states: Tensor, logits: Tensor) -> None:
        nearest = (states @ centroids.T).topk(head.centroid_intermediate_top_k).indices
        tokens = clusters[nearest].flatten(1)
        scores = table[tokens].float() @ states[..., None]
        logits.fill_(-torch.inf).scatter_(1, tokens, scores[..., 0])

    def logits(states: Tensor) -> Tensor:
        between_kernels(score, states, result := states.new_empty(len(states), clusters.numel()))
        return result

    return logits
