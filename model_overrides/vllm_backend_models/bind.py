"""Turns a loaded model into a fused decoder and a fused tower, by its family's specs."""

from typing import Any

from torch import nn
from vllm.config import ModelConfig
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.models.transformers.base import Base as TransformersBacked
from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer

from vllm_backend_models.blocks.embedding import embedding
from vllm_backend_models.blocks.norm import NoNorm, norm
from vllm_backend_models.families import find_family
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_models.mixers.shared_kv import KvSharingDecoder, SharedAttention
from vllm_backend_models.roles import Binder, NotExpressibleError, child
from vllm_backend_models.spec import Family
from vllm_backend_models.towers import FusedTower, Tower


def bind(binder: Binder, family: Family, config: Any) -> FusedDecoder:
    with binder.device:  # The tables that the layers make must lie with their weights.
        return _bind(binder, family, config)


def _bind(binder: Binder, family: Family, config: Any) -> FusedDecoder:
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


def find_decoder(model: nn.Module, model_config: ModelConfig) -> tuple[Family, nn.Module]:
    family = find_family(model_config.hf_config)
    if family is None:
        raise NotExpressibleError("no family describes it")
    held = {"", *dict(model.named_children())}
    others = () if family.decoder in held else filter(held.__contains__, family.other_decoders)
    path = "model" if isinstance(model, TransformersBacked) else next(iter(others), family.decoder)
    decoder = child(model, path)
    if not type(decoder).__module__.startswith(("vllm.", "transformers.", "torch.")):
        raise NotExpressibleError(f"its code is {type(decoder).__module__}, which may differ")
    return family, decoder


def held_tower(model: nn.Module, model_config: ModelConfig) -> Tower | None:
    """Returns the family's tower, unless this engine or stage has left it out."""
    family = find_family(model_config.hf_config)
    if not (family and family.tower):
        return None
    modules = dict(model.named_modules())
    held = modules.get(family.tower.path)
    return None if held is None or isinstance(held, StageMissingLayer) else family.tower


def bind_tower(tower: Tower, model: nn.Module, config: Any, chunk_tokens: int) -> FusedTower:
    module = child(model, tower.path)
    if any(isinstance(each, BaseLayerWithLoRA) for each in module.modules()):
        raise NotExpressibleError("it takes LoRA adapters")
    with (binder := Binder(module, 0, 0, chunk_tokens)).device:
        return tower.bind(binder, config)
