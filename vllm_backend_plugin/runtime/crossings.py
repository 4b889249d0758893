"""Carries tensors across, where vLLM's CPU runner calls a model that lies on a device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only
from vllm.forward_context import get_forward_context
from vllm.sequence import IntermediateTensors

from vllm_backend_models.batch import Batch
from vllm_backend_ops.registry import active_device
from vllm_backend_plugin import patching
from vllm_backend_plugin.patching import Patch
from vllm_backend_plugin.runtime.uploads import Uploads

_REASON = "vLLM's CPU runner takes the model to be on the host."


def patch_crossings(runner: Any) -> tuple[Patch, ...]:
    """Patches a runner's loaded model. The fused decoder's own inputs cross within its step."""
    model = runner.model
    if runner.is_pooling_model:
        patches = [wrap(runner.pooling_runner, "pool", _pool)]
    else:
        patches = [wrap(model, "compute_logits", _with_host_outputs)]
    if not runner.is_fused:
        patches.append(wrap(model, "forward", partial(_forward, Uploads(active_device()))))
    if encoders := getattr(runner.model_state, "encoder_runner", None):
        encoders.inputs_embeds = encoders.inputs_embeds.to(active_device())
        patches.append(wrap(encoders, "execute_mm_encoder", partial(_encode, encoders)))
        patches.append(wrap(model, "embed_input_ids", _embed))
    return tuple(patches)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Patch:
    """Has a method's calls go to `wrapper`, with the method itself as the first argument."""
    patching.apply(patch := Patch(owner, name, partial(wrapper, getattr(owner, name)), _REASON, ()))
    return patch


@contextmanager
def as_the_device(owner: Any) -> Iterator[None]:
    host, owner.device = owner.device, active_device()
    try:
        yield
    finally:
        owner.device = host


def _with_host_outputs(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, function(*args, **kwargs))


def _encode(encoders: Any, encode: Callable[..., Any], inputs: Any) -> Any:
    with as_the_device(encoders):  # It takes the pixels there.
        return encode(inputs)


def _embed(embed: Callable[..., Tensor], input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Takes only the ids along. Models expect the mask of the images' tokens on the host."""
    return embed(input_ids.to(active_device(), non_blocking=True), *args, **kwargs)


def _pool(pool: Callable[..., Any], states: Tensor, batch: Any, requests: Any) -> Any:
    batch = copy(batch)
    batch.query_start_loc = batch.query_start_loc.to(states.device)
    return _with_host_outputs(pool, states, batch, requests)


def _forward(uploads: Uploads, forward: Callable[..., Any], **inputs: Any) -> Any:
    """Runs vLLM's own forward, whose attention finds its pages in the context."""
    context, received = get_forward_context(), inputs["intermediate_tensors"]
    tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
    batch = Batch(None, inputs["positions"], received, None, context.attn_metadata)
    batch, tensors = uploads(batch, tensors)
    context.attn_metadata = batch.pages
    output = forward(**inputs | tensors | {"intermediate_tensors": batch.received})
    if isinstance(output, IntermediateTensors):
        return IntermediateTensors({name: each.cpu() for name, each in output.items()})
    return output
