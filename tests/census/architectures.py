"""The text-generating architectures that vLLM and transformers know, and their tiny configs."""

import json

import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto
from vllm.model_executor.models import registry

from support.shrinking import shrunk

# What a default config lacks, or has in a form that no published one does. By `model_type`.
_KV_HEADS, _HEAD = {"num_key_value_heads": 2}, {"head_dim": 32}
_DENSE_FIRST = {"mlp_layer_types": ["dense", *["sparse"] * 3]}
_LFM2 = {"layer_types": ["conv", "full_attention"] * 2}


def _sections(*counts):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": counts}}


def _halved(sections):
    return {"rope_parameters": sections["rope_parameters"] | {"partial_rotary_factor": 0.5}}


AMENDMENTS = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "falcon": {"ffn_hidden_size": 512},
    "falcon_h1": {"mamba_d_head": 32, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "gemma4": {"vision_config": {"num_hidden_layers": 1, "hidden_size": 64}},
    "gemma4_unified": {"vision_config": {}},
    "glm4_moe_lite": _DENSE_FIRST,
    "glm4v_text": _halved(_sections(2, 3, 3)),
    "glm4v_moe_text": _halved(_sections(2, 3, 3)),
    "glm_ocr_text": _HEAD | _sections(4, 6, 6),
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD | {"num_experts": 4, "moe_topk": 2},
    "hy_v3": _DENSE_FIRST,
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "mamba2": {"num_heads": 8},
    "minicpm_ocr": {"tie_word_embeddings": False},
    "nemotron": _KV_HEADS,
    "paddleocr_vl_text": _sections(4, 6, 6),
    "qwen3_vl_moe_text": {"moe_intermediate_size": 48},
    "qwen2_5_omni_text": _sections(4, 6, 6),
    "qwen2_vl_text": _sections(4, 6, 6),
    "qwen2_5_vl_text": _sections(4, 6, 6),
}


# vLLM reads these only as their makers lay them out, which is not how transformers saves them.
OTHER_LAYOUTS = "Cosmos3EdgeForConditionalGeneration", "Qwen2_5OmniThinkerForConditionalGeneration"


def architectures():
    tables = "TEXT_GENERATION", "MULTIMODAL", "TRANSFORMERS_SUPPORTED"
    vllms = {name for table in tables for name in getattr(registry, f"_{table}_MODELS")}
    generate = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
    return sorted(vllms & generate)


def lay_out_as_published(architecture, folder):
    """vLLM reads Qwen3-VL-MoE's experts with their inputs first, as its makers store them."""
    if architecture == "Qwen3VLMoeForConditionalGeneration":
        tensors = load_file(file := folder / "model.safetensors")
        stacks = {
            name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name
        }
        save_file(tensors | stacks, file)


def tiny_config(architecture):
    if architecture in OTHER_LAYOUTS:
        raise ValueError("vLLM reads another layout")
    config = getattr(transformers, architecture).config_class().to_dict()
    (config.get("text_config") or config).pop("per_layer_config", None)
    config = shrunk(config)
    for each in (config, config.get("text_config") or {}):
        each.update(json.loads(json.dumps(AMENDMENTS.get(each.get("model_type"), {}))))
    return config
