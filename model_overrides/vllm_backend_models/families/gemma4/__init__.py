"""Gemma4. Its small models embed each token again for every layer, and one has experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.embedding import embedding
from vllm_backend_models.blocks.linear import column_linear, replicated_linear
from vllm_backend_models.blocks.norm import Norm, norm
from vllm_backend_models.blocks.routing import Routing
from vllm_backend_models.roles import Binder
from vllm_backend_models.spec import Attention, Experts, Family, Layer, Mlp
from vllm_backend_ops import ops


def _layer(config: Any, index: int) -> Layer:
    first_to_share = config.num_hidden_layers - config.num_kv_shared_layers
    return layer_spec(config, index, shares_kv=index >= first_to_share)


def layer_spec(config: Any, index: int, shares_kv: bool) -> Layer:
    attention = Attention(head_norms=("q_norm", "k_norm"), value_norm="v_norm")
    if shares_kv:
        attention = Attention(qkv="q_proj", head_norms=("q_norm", None))
    mlp = Mlp(config.hidden_activation)
    return Layer(
        attention,
        _MlpAndExperts(mlp) if config.num_experts else mlp,
        mixer_output_norm="post_attention_layernorm",
        post_norm=None if config.num_experts else "pre_feedforward_layernorm",
        feed_forward_output_norm="post_feedforward_layernorm",
        ending=_Ending(index),
    )


@dataclass(frozen=True)
class _MlpAndExperts:
    """A dense MLP beside routed experts. The two, and the router, have separate input norms."""

    mlp: Mlp

    def bind(self, binder: Binder, layer: Any) -> Any:
        def normed(name: str) -> Any:
            return norm(binder.claim(layer, name))

        router: Any = binder.claim(layer, "router")
        routing = Routing(layer.experts.router.top_k, True, scales=router.per_expert_scale)
        experts = Experts("experts", "router.proj").bind(binder, layer, routing)
        weight = router.scale.float() * router.hidden_size**-0.5
        for_router: Any = Norm(weight, router.norm.variance_epsilon)
        for_mlp, for_experts = (normed(f"pre_feedforward_layernorm{end}") for end in ("", "_2"))
        of_mlp, of_experts = (normed(f"post_feedforward_layernorm_{end}") for end in "12")
        mlp = self.mlp.bind(binder, layer)

        def both(x: Tensor, _: None) -> Tensor:
            routed = experts(for_experts(x), None, for_router(x))
            return ops.scaled_add(of_mlp(mlp(for_mlp(x), None)), 1.0, of_experts(routed))

        return both


@dataclass(frozen=True)
class _Ending:
    """Ends a layer: adds its per-layer embedding, if any, and applies `layer_scalar`."""

    index: int

    def bind(self, binder: Binder, layer: Any) -> Callable[[Batch, Tensor], Tensor]:
        scale = layer.layer_scalar.item()
        if getattr(layer, "per_layer_input_gate", None) is None:
            return lambda _, x: ops.scaled_add(x, scale)
        names = "per_layer_input_gate", "per_layer_projection"
        gate, project = (replicated_linear(binder.claim(layer, name)) for name in names)
        normed: Any = norm(binder.claim(layer, "post_per_layer_input_norm"))

        def end(batch: Batch, x: Tensor) -> Tensor:
            gated = ops.gate(batch.layer_inputs[self.index], gate(x)[:, None], "gelu_tanh")
            return ops.scaled_add(normed(project(gated)), scale, x, scale)

        return end


def _layer_inputs(binder: Binder) -> Callable[[Batch, Tensor], Sequence[Tensor]] | None:
    decoder: Any = binder.decoder
    if not (size := decoder.hidden_size_per_layer_input):
        return None
    look_up = embedding(binder.claim(decoder, "embed_tokens_per_layer"), size**0.5, binder.rows)
    project = column_linear(binder.claim(decoder, "per_layer_model_projection"))
    each = norm(binder.claim(decoder, "per_layer_projection_norm"))
    weight = each.weight.expand(len(decoder.layers), -1)
    # The norm undoes the scaling of its input by 1 / sqrt(width), except in its epsilon.
    eps = each.eps * decoder.config.hidden_size

    def layer_inputs(batch: Batch, embedded: Tensor) -> Sequence[Tensor]:
        projected = ops.head_norm(project(embedded).view(-1, *weight.shape), weight, eps)
        tokens: Any = batch.token_ids
        own = batch.layer_inputs[0].flatten(1) if batch.layer_inputs else look_up(tokens)
        return ops.scaled_add(projected, 0.5**0.5, own, 0.5**0.5)[:, None].split(size, dim=2)

    return layer_inputs


FAMILY = Family(
    "Gemma4",
    architectures=("Gemma4ForCausalLM",),
    layer=_layer,
    embedding_scale=lambda config: config.hidden_size**0.5,
    layer_inputs=_layer_inputs,
    layer_inputs_argument="per_layer_inputs",
    assistant=f"{__name__}.assistant:bind_assistant",
    one_stage_options=("hidden_size_per_layer_input", "num_kv_shared_layers"),
)
