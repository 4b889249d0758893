"""Gives the config.json and the generation_config.json of a GGUF model."""

import math
from collections import Counter
from typing import Any

from vllm_backend_plugin.quantization.gguf.architectures import Config, architecture_of
from vllm_backend_plugin.quantization.gguf.blocks import FLOAT_TYPES, QUANTIZED_TYPES
from vllm_backend_plugin.quantization.gguf.header import DamagedFileError
from vllm_backend_plugin.quantization.gguf.model import GgufModel
from vllm_backend_plugin.quantization.gguf.rotary import rope_parameters
from vllm_backend_plugin.quantization.gguf.settings import ModelSettings
from vllm_backend_plugin.quantization.gguf.shapes import shape_fault
from vllm_backend_plugin.quantization.gguf.tensors import EMBEDDING, HEAD, module_tensors
from vllm_backend_plugin.quantization.gguf.vocabulary import special_ids, stop_ids

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def own_config(model: GgufModel) -> Config:
    config = _architecture_config(model) | _storage_config(model)
    if fault := shape_fault(model, config):
        raise DamagedFileError(model.path, fault)
    return config


def adopted_config(model: GgufModel, original: Config, source: str) -> Config:
    """Takes the `original` model's config, but for what it says of how the weights are stored."""
    dropped = "quantization_config", "torch_dtype", "transformers_weights", "auto_map"
    config = {key: original[key] for key in original if key not in dropped} | _storage_config(model)
    try:
        fits = config["model_type"] in architecture_of(model).model_types
        fault = shape_fault(model, config) if fits else f"its model_type is {config['model_type']}"
    except KeyError as error:
        fault = f"it lacks {error}"
    if fault:
        raise ValueError(
            f"The config of {source} does not fit {model.path}: {fault}. Name the model that the "
            "file was made from, or leave out --hf-config-path."
        )
    return config


def generation_config(model: GgufModel) -> Config:
    stored = {
        ours: model.metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()
    }
    sampling = {key: value for key, value in stored.items() if value is not None}
    config = sampling | ({"do_sample": True} if sampling else {})
    return config | _token_ids(model) | {"eos_token_id": stop_ids(model) or None}


def _architecture_config(model: GgufModel) -> Config:
    architecture, settings = architecture_of(model), ModelSettings(model)
    if not (table := module_tensors(model).get((EMBEDDING, "weight"))):
        raise ValueError(f"{model.path} holds no weights of a whole model. Name the model's file.")
    width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_size = settings.size("attention.key_length", width // heads)
    context = settings.size("context_length")
    config = {
        "architectures": [architecture.model_class],
        "model_type": architecture.model_types[0],
        "vocab_size": table.shape[0],
        "hidden_size": width,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": settings.take("attention.layer_norm_rms_epsilon", float),
        "max_position_embeddings": context,
        "rope_parameters": rope_parameters(
            settings, head_size, context, architecture.yarn_defaults
        ),
        **_token_ids(model),
    }
    config |= architecture.own_config(settings, config)
    if architecture.interleaves_rotary and "partial_rotary_factor" in config["rope_parameters"]:
        raise settings.refusal("rope.dimension_count")
    if not settings.take("attention.causal", bool, True):
        raise settings.refusal("attention.causal")
    settings.require_all_taken()
    return config


def _storage_config(model: GgufModel) -> Config:
    tensors, weights, quantized = module_tensors(model), Counter[str](), []
    for (module, _), tensor in tensors.items():
        weights[tensor.type_name] += math.prod(tensor.shape)
        if tensor.type_name in QUANTIZED_TYPES:
            quantized.append(module)
    # The dtype is one that holds the float matrices as they are. Norms are always in float32.
    if "F16" in weights and not architecture_of(model).overflows_float16:
        dtype = "float16"
    else:
        dtype = "float32" if weights.keys() == {"F32"} else "bfloat16"
    config: Config = {"dtype": dtype, "tie_word_embeddings": (HEAD, "weight") not in tensors}
    if types := [name for name, _ in weights.most_common() if name not in FLOAT_TYPES]:
        config["quantization_config"] = {
            "quant_method": "gguf",
            "gguf_types": types,
            "bits": QUANTIZED_TYPES[types[0]].bits,
            "quantized_modules": quantized,
        }
    return config


def _token_ids(model: GgufModel) -> dict[str, Any]:
    """None overrides a config class's default, which is some other model's."""
    ids = special_ids(model)
    return {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}
