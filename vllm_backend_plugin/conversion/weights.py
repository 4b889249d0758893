"""Which of a loaded model's linears are quantized, and the tensors that replace their weights."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import starmap
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.mistral import MistralForCausalLM

from vllm_backend_errors import RefusalError
from vllm_backend_models.building.model import DefinedModel
from vllm_backend_models.layers.experts import experts_in
from vllm_backend_ops.formats.int4 import Int4Weight
from vllm_backend_plugin.conversion.recipe import Recipe
from vllm_backend_plugin.conversion.transform import InputTransform, forget_feedback
from vllm_backend_plugin.system.heap import release_free_memory
from vllm_backend_plugin.weights.schemes.smoothquant import SmoothQuantConfig
from vllm_backend_plugin.weights.schemes.tied_table import embeddings

NamedTensors = Iterator[tuple[str, Tensor]]


def layers_to_quantize(model: nn.Module, recipe: Recipe) -> dict[str, Any]:
    """Returns the layers by their weights' names, as the config will choose them at loading."""
    offered = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, LinearBase | ParallelLMHead) and layer.quant_config is not None
    }
    config = _config(offered, recipe)
    parts = [part for layer in offered.values() for part in config.parts_of(layer.prefix)]
    if recipe.bits == 4 and not any(map(is_table, offered.values())):
        parts.append("lm_head")  # That name then stands for a tied table.
    for pattern in (*recipe.keep_float, *recipe.keep_int8):
        flag = "--keep-float" if pattern in recipe.keep_float else "--keep-int8"
        if not any(fnmatchcase(part, pattern) for part in parts):
            raise RefusalError(
                f"{flag} {pattern} matches no linear. They have names such as {parts[0]} and "
                f"{parts[-1]}; * stands for any part of one."
            )
    return {f"{n}.weight": m for n, m in offered.items() if config.layer_scheme(m, m.prefix)}


def is_table(layer: nn.Module) -> bool:
    """Tells whether a layer is an embedding or a head, with a row for each token."""
    return isinstance(layer, VocabParallelEmbedding)


def is_expert(name: str) -> bool:
    return ".experts." in name


def has_embedding(layers: Mapping[str, Any]) -> bool:
    return any(map(_is_embedding, layers.values()))


def _is_embedding(layer: nn.Module) -> bool:
    return is_table(layer) and not isinstance(layer, ParallelLMHead)


def tied_table(model: nn.Module, layers: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Returns the embedding by its weight's name, if it is to be quantized with the head."""
    tables = {f"{name}.weight": layer for name, layer in embeddings(model).items()}
    if recipe.bits == 8 or len(tables) != 1 or not recipe.config(tied_table=True).table_scheme():
        return {}
    (table,) = tables.values()
    # A model with no head of its own, such as Gemma2, multiplies by the embedding itself.
    heads = [layer for layer in model.modules() if isinstance(layer, ParallelLMHead)]
    tied = all(head.weight is table.weight and head in layers.values() for head in heads)
    return tables if tied else {}


def layers_in_4_bits(layers: Mapping[str, Any], recipe: Recipe) -> list[str]:
    """Names the layers that get 4 bits, assuming that the head passes its accuracy trial."""
    if recipe.bits == 8:
        return []
    linears = {name: layer for name, layer in layers.items() if not is_table(layer)}
    config = _config(linears, recipe)
    config.tied_table = config.int4_head = True
    schemes = {
        name: config.table_scheme()
        if _is_embedding(layer)
        else config.layer_scheme(layer, layer.prefix)
        for name, layer in layers.items()
    }
    return [name for name, scheme in schemes.items() if scheme and scheme.format is Int4Weight]


def _config(layers: Mapping[str, Any], recipe: Recipe) -> SmoothQuantConfig:
    config = recipe.config()
    for layer in layers.values():
        config.packed_modules_mapping = layer.quant_config.packed_modules_mapping
    return config


def quantized_tensors(
    model: Any,
    checkpoint: NamedTensors,
    layers: Mapping[str, Any],
    transforms: Mapping[str, InputTransform],
) -> NamedTensors:
    """The checkpoint's tensors under their own names, with each layer's weight replaced."""

    def replaced(name: str, target: str, weight: Tensor) -> NamedTensors:
        release_free_memory()
        for suffix, tensor in transforms[target].quantize(weight).items():
            yield name.removesuffix("weight") + suffix, tensor

    if isinstance(model, MistralForCausalLM):
        # In Mistral's own format, vLLM reorders rows, but only under the name `weight`.
        checkpoint = starmap(model.maybe_remap_mistral, checkpoint)
    elif isinstance(model, DefinedModel):
        checkpoint = iter(model.split_linears(checkpoint))
    pending, mixtures = dict(layers), experts_in(model)
    stacks = {name.rpartition(".")[0] for name in mixtures}
    float_head = not any(map(is_table, layers.values()))
    # With a quantized head, a second copy of a tied table has no use.
    modules = () if float_head else model.named_modules()
    heads = {f"{name}.weight" for name, each in modules if isinstance(each, ParallelLMHead)}
    with tqdm(desc="Quantizing", total=len(layers), unit="layer", smoothing=0) as progress:
        for name, tensor in checkpoint:
            # vLLM renames and fuses tensors. Loading one again tells where it went.
            if (targets := model.load_weights([(name, tensor)])) is None:
                raise RefusalError(cannot_follow(name))
            if any(each.rpartition(".")[0] in stacks for each in targets):
                continue
            if target := next((each for each in targets if each in layers), None):
                yield from replaced(name, target, _as_loaded(name, tensor, layers[target]))
                progress.update(pending.pop(target, None) is not None)
            # vLLM passes over a stored head that it has tied, but expects it at the next load.
            elif set(targets) - heads or (float_head and name.endswith("lm_head.weight")):
                yield name, tensor
        # Checkpoints stack experts in many ways, so these are taken from the loaded model.
        for path, experts in mixtures.items():
            for own, name, tensor in experts.stored_tensors():
                if (target := f"{path}.{own}") in layers:
                    yield from replaced(name, target, tensor)
                    progress.update(pending.pop(target, None) is not None)
                else:
                    yield name, tensor.clone()
        for name, layer in pending.items():
            if not isinstance(layer, ParallelLMHead):
                raise RefusalError(cannot_follow(name))
            yield from replaced(name, name, layer.weight[: layer.org_vocab_size])  # it is tied
            progress.update()
    forget_feedback()


def _as_loaded(name: str, tensor: Tensor, layer: nn.Module) -> Tensor:
    """Returns the tensor as [outputs, inputs]. GPT-2, for one, stores its weights transposed."""
    weight = layer.get_parameter("weight")
    for candidate in (tensor, tensor.T):
        if candidate.shape[1] == weight.shape[1]:
            # Fusing and reordering keep a row whole; anything else changes its values.
            row = candidate[len(candidate) // 2].to(weight.dtype)
            suspects = weight[weight[:, 0] == row[0]]
            if (suspects == row).all(dim=1).any():
                return candidate
    raise RefusalError(cannot_follow(name))


def cannot_follow(name: str) -> str:
    return (
        f"vLLM changes {name} as it loads it, so a quantized copy would not load rightly. "
        "Serve this model without --quantization."
    )
