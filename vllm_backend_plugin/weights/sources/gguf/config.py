"""Gives the config.json and the generation_config.json of a GGUF model."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from vllm.logger import init_logger

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.architecture import layer_count
from vllm_backend_models.gguf.blocks import QUANTIZED_TYPES
from vllm_backend_models.gguf.header import DamagedFileError
from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import HEAD
from vllm_backend_plugin.weights.sources.gguf.architectures import architecture_of
from vllm_backend_plugin.weights.sources.gguf.pooling import POOLING_SETTINGS
from vllm_backend_plugin.weights.sources.gguf.sampling import sampling_defaults
from vllm_backend_plugin.weights.sources.gguf.shapes import shape_fault
from vllm_backend_plugin.weights.sources.gguf.tensors import original_parameters
from vllm_backend_plugin.weights.sources.gguf.vocabulary import PREFIX, special_ids, stop_ids

logger = init_logger(f"vllm.{__name__}")


def own_config(model: GgufModel) -> Config:
    parameters, settings = original_parameters(model), ModelSettings(model)
    config = _storage_config(model, parameters) | _architecture_config(settings, parameters)
    if fault := shape_fault(model, config):
        raise DamagedFileError(model.path, fault)
    if settings.assumptions:
        logger.info(
            "%s lacks some of its model's settings, so it is assumed that %s. If the original "
            "differs, name it in --hf-config-path.",
            model.path.name,
            "; ".join(settings.assumptions),
        )
    return config


def adopted_config(model: GgufModel, original: Config, source: str) -> Config:
    """Takes the `original` model's config, but for what it says of how the weights are stored.

    Of an image model it takes the text's config, since the file holds no more than that part.
    """
    dropped = "quantization_config", "torch_dtype", "transformers_weights", "auto_map"
    text, classes = original.get("text_config", original), architecture_of(model).classes
    config = {key: text[key] for key in text if key not in dropped}
    config = architecture_of(model).adopt(config)
    config |= _storage_config(model, original_parameters(model))
    fault: str | None = f"its model_type is {config.get('model_type')}"
    if model_class := classes.get(config.get("model_type", "")):
        config["architectures"] = [model_class]
        fault = shape_fault(model, config)
    if fault:
        raise RefusalError(
            f"The config of {source} does not fit {model.path}: {fault}. Name the model that the "
            "file was made from, or leave out --hf-config-path."
        )
    return config


def generation_config(model: GgufModel) -> Config:
    sampling = sampling_defaults(model)
    config = sampling | ({"do_sample": True} if sampling else {})
    if suppressed := model.integers(f"{PREFIX}suppress_tokens", []):
        config["suppress_tokens"] = suppressed
    return config | _token_ids(model) | {"eos_token_id": stop_ids(model) or None}


def _architecture_config(settings: ModelSettings, parameters: Parameters) -> Config:
    architecture = architecture_of(model := settings.model)
    # Some settings become lists with an entry for each layer, so their count is checked first.
    start = f"{architecture.layers}."
    layers = {x.removeprefix(start).partition(".")[0] for x in parameters if x.startswith(start)}
    if layer_count(settings) > len(layers):
        lacking = next(index for index in range(len(layers) + 1) if str(index) not in layers)
        raise DamagedFileError(model.path, f"there is no tensor for {start}{lacking}")
    config = {"model_type": next(iter(architecture.classes))} | architecture.config(settings)
    is_causal = not architecture.is_encoder
    if settings.take("attention.causal", bool, is_causal) != is_causal:
        raise settings.refusal("attention.causal")
    settings.ignore(*POOLING_SETTINGS)
    settings.require_all_taken()
    model_class = architecture.classes[config["model_type"]]
    return {"architectures": [model_class], **config, **_token_ids(model)}


def _storage_config(model: GgufModel, parameters: Parameters) -> Config:
    architecture = architecture_of(model)
    if not (table := parameters.get(f"{architecture.table}.weight")):
        raise RefusalError(
            f"{model.path} holds no weights of a whole model. Name the model's file."
        )
    weights = _weights_by_type(parameters)
    # The dtype is one that holds the float matrices as they are. Norms are always in float32.
    if weights.keys() == {"F32"} or any(each.is_widened for each in parameters.values()):
        dtype = "float32"
    elif architecture.is_encoder and not weights.keys() & {"F16", "BF16"}:
        dtype = "float32"  # It has no KV cache, so this costs nothing.
    elif "F16" in weights and not architecture.overflows_float16:
        dtype = "float16"
    else:
        dtype = "bfloat16"
    config: Config = {
        "dtype": dtype,
        "vocab_size": table.shape[0],  # The converter may drop rows that no token has.
        "tie_word_embeddings": f"{HEAD}.weight" not in parameters,
    }
    return config | quantization_config(model, parameters)


def _weights_by_type(parameters: Parameters) -> Counter[str]:
    weights = Counter[str]()
    for parameter in parameters.values():
        weights[parameter.type_name] += math.prod(parameter.shape)
    return weights


def quantization_config(model: GgufModel, parameters: Parameters) -> Config:
    """Gives that part of the config, or nothing if all the `parameters` are floats."""
    architecture, counts = architecture_of(model), _weights_by_type(parameters).most_common()
    if not (types := [name for name, _ in counts if name in QUANTIZED_TYPES]):
        return {}
    matrices = {name: each for name, each in parameters.items() if len(each.shape) > 1}
    settings = {
        "quant_method": "gguf",
        "gguf_types": types,
        "bits": QUANTIZED_TYPES[types[0]].bits,
        "table": architecture.table,
        "layers": architecture.layers if architecture.is_encoder else None,
        "quantized_modules": _modules(x for x in matrices if matrices[x].is_quantized),
        "float_modules": _modules(x for x in matrices if not matrices[x].is_quantized),
        "reordered_modules": _modules(parameters.matching(r"\.input_order")),
    }
    return {"quantization_config": settings}


def _modules(names: Iterable[str]) -> list[str]:
    return [name.rpartition(".")[0] for name in names]


def _token_ids(model: GgufModel) -> dict[str, Any]:
    """Returns the special token ids. None overrides the config class's default, another model's."""
    ids = special_ids(model)
    return {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}
