"""Turns a loaded model into a fused decoder, by its family's specs."""

from typing import Any

from vllm.model_executor.models.utils import PPMissingLayer

from vllm_backend_models.blocks.embedding import embedding
from vllm_backend_models.blocks.norm import NoNorm, norm
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_models.mixers.shared_kv import KvSharingDecoder, SharedAttention
from vllm_backend_models.roles import Binder, NotExpressibleError, child
from vllm_backend_models.spec import Family


def bind(binder: Binder, family: Family, config: Any) -> FusedDecoder:
    decoder, specs = binder.decoder, family.layer_specs(config)
    modules = list(child(decoder, family.layers).children())
    held = [i for i, module in enumerate(modules) if not isinstance(module, PPMissingLayer)]
    here = range(held[0], held[-1] + 1)
    layers = [specs[i].bind(binder, modules[i]) if i in here else None for i in range(len(modules))]
    embed: Any = None
    if family.summed_embeddings:
        binder.before_step.append(family.summed_embeddings.bind(binder, decoder))
    else:
        embed = binder.claim(decoder, family.embedding)
    final_norm: Any = family.final_norm and binder.claim(decoder, family.final_norm)
    layer_inputs = family.layer_inputs(binder)
    binder.require_all_claimed()
    if here.start == 0 and embed is not None:
        embed = embedding(embed, family.embedding_scale(config), binder.rows)
    if here.stop == len(modules):
        final_norm = norm(final_norm) if family.final_norm else NoNorm()
    sharing = [isinstance(spec.mixer, SharedAttention) for spec in specs]
    if any(sharing) and not all(sharing):
        raise NotExpressibleError("only some of its layers share keys and values")
    kind = KvSharingDecoder if any(sharing) else FusedDecoder
    return kind(
        config, embed, layers, here, final_norm, binder.rows, binder.before_step, layer_inputs
    )
