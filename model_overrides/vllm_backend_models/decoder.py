"""The decoder's forward pass, over plain callables. One layer body and one loop serve all five."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from vllm.sequence import IntermediateTensors

from vllm_backend_models.sharing_groups import SHARED_KV_NAMES, KvStates, share_factor
from vllm_backend_ops.pauses import between_kernels

Positions = Any
"""A tensor or a whole `Batch`. The base functions only pass it on."""
Norm = Callable[[Tensor], Any]
Embedding = Callable[[Tensor], Tensor]
Join = Callable[[Tensor, Tensor], Tensor]


def decoder_layer_forward_base(
    positions: Positions,
    hidden_states: Tensor,
    input_layernorm: Norm,
    self_attn: Callable[..., Tensor],
    post_layernorm: Norm,
    mlp: Callable[..., Tensor],
    apply_residual_connection_post_layernorm: bool = False,
    position_name: str = "positions",
    input_norm_fuse_en: bool = False,
    post_norm_fuse_en: bool = False,
    *,
    parallel_residual: bool = False,
    attn_join: Join | None = None,
    mlp_join: Join | None = None,
) -> Tensor:
    """One decoder layer. `self_attn` and `mlp` add the residual themselves.

    A norm whose `*_fuse_en` flag is set returns int8 values and their scale. Attention is called
    by keyword, with the positions, `hidden_states`, `residual` and `smooth_quant_scale`. The MLP
    gets `(x, residual)`, and `smooth_quant_scale` only if its norm is fused. The residual is the
    norm's input, or its output under `apply_residual_connection_post_layernorm`.

    Under `parallel_residual`, both norms take the layer's input. A branch that has a join gets
    None as its residual, and `join(its output, the residual)` does the adding.
    """
    from_norm = apply_residual_connection_post_layernorm
    if from_norm and (input_norm_fuse_en or post_norm_fuse_en):
        raise ValueError(
            "apply_residual_connection_post_layernorm takes the residual from the norm's output, "
            "which a fused norm gives in int8. Turn off input_norm_fuse_en and post_norm_fuse_en."
        )

    if from_norm and parallel_residual:
        raise ValueError(
            "With parallel_residual there is one residual, which cannot be both norms' output. "
            "Turn off that, or apply_residual_connection_post_layernorm."
        )

    normed = input_layernorm(hidden_states)
    normed, scale = normed if input_norm_fuse_en else (normed, None)
    residual = normed if from_norm else hidden_states
    attended = self_attn(
        **{position_name: positions},
        hidden_states=normed,
        residual=None if attn_join else residual,
        smooth_quant_scale=scale,
    )
    attended = attn_join(attended, residual) if attn_join else attended

    normed = post_layernorm(hidden_states if parallel_residual else attended)
    normed, scale = normed if post_norm_fuse_en else (normed, None)
    residual = normed if from_norm else attended
    scaling = {"smooth_quant_scale": scale} if post_norm_fuse_en else {}
    output = mlp(normed, None if mlp_join else residual, **scaling)
    return mlp_join(output, residual) if mlp_join else output


def hunyuan_decoder_layer_forward_base(
    positions: Positions,
    hidden_states: Tensor,
    input_layernorm: Norm,
    self_attn: Callable[..., tuple[Tensor, KvStates | None]],
    post_layernorm: Norm,
    mlp: Callable[..., Tensor],
    kv_states: KvStates | None = None,
    apply_residual_connection_post_layernorm: bool = False,
    position_name: str = "positions",
    input_norm_fuse_en: bool = False,
    post_norm_fuse_en: bool = False,
    **joining: Any,
) -> tuple[Tensor, KvStates | None]:
    """`decoder_layer_forward_base`, for an attention that takes and returns `kv_states`."""

    def attend(**arguments: Any) -> Tensor:
        nonlocal kv_states
        attended, kv_states = self_attn(**arguments, kv_states=kv_states)
        return attended

    hidden_states = decoder_layer_forward_base(
        positions,
        hidden_states,
        input_layernorm,
        attend,
        post_layernorm,
        mlp,
        apply_residual_connection_post_layernorm,
        position_name,
        input_norm_fuse_en,
        post_norm_fuse_en,
        **joining,
    )
    return hidden_states, kv_states


def decoder_model_forward_base(
    input_ids: Tensor,
    positions: Positions,
    layers: Sequence[Callable[[Positions, Tensor], Tensor]],
    embed_input_ids: Embedding,
    norm: Norm,
) -> Tensor:
    """Embeds, calls `layer(positions, hidden)` for each layer, and norms."""
    return decoder_model_forward_base_pp(
        input_ids, positions, None, layers, 0, len(layers), embed_input_ids, norm
    )


def decoder_model_forward_base_pp(
    input_ids: Tensor | None,
    positions: Positions,
    intermediate_tensors: IntermediateTensors | None,
    layers: Sequence[Callable[[Positions, Tensor], Tensor]],
    start_layer: int,
    end_layer: int,
    embed_input_ids: Embedding,
    norm: Norm,
    inputs_embeds: Tensor | None = None,
) -> Tensor | IntermediateTensors:
    """One pipeline stage: layers [start_layer, end_layer) of the whole model's `layers`.

    The stage with the first layer starts from `inputs_embeds`, or else embeds `input_ids`. The
    stage with the last layer norms. Between stages go `IntermediateTensors`.
    """
    if not 0 <= start_layer < end_layer <= len(layers):
        raise ValueError(
            f"A stage must hold some of the model's {len(layers)} layers, but this one has "
            f"[{start_layer}, {end_layer})."
        )
    if start_layer > 0:
        hidden_states = _received(intermediate_tensors, "hidden_states", start_layer)
    elif inputs_embeds is not None:
        hidden_states = inputs_embeds
    elif input_ids is not None:
        hidden_states = embed_input_ids(input_ids)
    else:
        raise ValueError("The first stage needs input_ids or inputs_embeds.")

    for index in range(start_layer, end_layer):
        hidden_states = layers[index](positions, hidden_states)

    if end_layer < len(layers):
        return IntermediateTensors({"hidden_states": hidden_states})
    return norm(hidden_states)


def hunyuan_decoder_model_forward_base_pp(
    config: Any,
    input_ids: Tensor | None,
    positions: Positions,
    intermediate_tensors: IntermediateTensors | None,
    layers: Sequence[Callable[..., tuple[Tensor, KvStates | None]]],
    start_layer: int,
    end_layer: int,
    embed_input_ids: Embedding,
    norm: Norm,
    inputs_embeds: Tensor | None = None,
) -> Tensor | IntermediateTensors:
    """`decoder_model_forward_base_pp`, calling `layer(positions, hidden, kv_states)`.

    The first layer of a sharing group gets None, and the others get what it returned. Where a
    stage ends inside a group, that goes on to the next stage.
    """
    factor = share_factor(config)
    shared: KvStates | None = None
    if start_layer % factor:
        key, value = (_received(intermediate_tensors, n, start_layer) for n in SHARED_KV_NAMES)
        shared = key, value

    def sharing(index: int) -> Callable[[Positions, Tensor], Tensor]:
        def layer(positions: Positions, hidden_states: Tensor) -> Tensor:
            nonlocal shared
            if index % factor:
                return layers[index](positions, hidden_states, shared)[0]
            hidden_states, shared = layers[index](positions, hidden_states, None)
            return hidden_states

        return layer

    output = decoder_model_forward_base_pp(
        input_ids,
        positions,
        intermediate_tensors,
        [sharing(index) for index in range(len(layers))],
        start_layer,
        end_layer,
        embed_input_ids,
        norm,
        inputs_embeds,
    )
    if isinstance(output, Tensor) or end_layer % factor == 0:
        return output
    if shared is None:
        raise ValueError(f"Layer {end_layer - end_layer % factor} returned no kv_states to share.")
    sent = zip(SHARED_KV_NAMES, map(_contiguous, shared), strict=True)
    return IntermediateTensors(output.tensors | dict(sent))


def _contiguous(tensor: Tensor) -> Tensor:
    between_kernels(Tensor.copy_, copy := tensor.new_empty(tensor.shape), tensor)
    return copy


def _received(tensors: IntermediateTensors | None, name: str, start_layer: int) -> Tensor:
    if tensors is None or name not in tensors.tensors:
        raise ValueError(
            f"A stage that starts at layer {start_layer} needs intermediate_tensors[{name!r}]."
        )
    return tensors[name]
