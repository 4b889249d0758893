"""The `gemma4v` projector. The encoder of sounds that may share its file is not read."""

import math
from collections.abc import Mapping

from vllm_backend_models.families.llama.mmproj import SCALE
from vllm_backend_models.gguf.parameters import Parameter, Parameters
from vllm_backend_models.gguf.projector import (
    EPSILON,
    HEADS,
    PATCH,
    ImageModelClass,
    Projector,
    attention_names,
    encoder_config,
    has_width_for_blocks,
    shape_of,
)
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import HEAD_NORMS, mlp_names

_SOFT_TOKENS, _USUAL_POOLING = 280, 3
_LINEARS = attention_names("self_attn", "o_proj") | mlp_names("mlp")
_BOUNDS = "input_min", "input_max", "output_min", "output_max"
_NAMES = {
    **{stored: f"{name}.linear" for stored, name in _LINEARS.items()},
    **{f"{stored}.{x}": f"{name}.{x}" for stored, name in _LINEARS.items() for x in _BOUNDS},
    **HEAD_NORMS,
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_OUTER = {
    "v.patch_embd": "vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
    "v.std_bias": "vision_tower.std_bias",
    "v.std_scale": "vision_tower.std_scale",
    "mm.input_projection": "embed_vision.embedding_projection",
}
_TOKENS = {
    "boi": ("<|image>",),
    "eoi": ("<image|>",),
    "image": ("<|image|>",),
    "video": ("<|video|>",),
    "boa": ("<|audio>",),
    "eoa": ("<audio|>",),
    "audio": ("<|audio|>",),
}


def _config(settings: ModelSettings, ids: Mapping[str, int]) -> Config:
    tensors, size = settings.model.tensors, shape_of(settings, "v.blk.0.attn_q_norm.weight")[0]
    vision = encoder_config(settings) | {
        "head_dim": size,
        "num_key_value_heads": settings.size(HEADS),
        "rms_norm_eps": settings.above(0, EPSILON),
        "position_embedding_size": shape_of(settings, "v.position_embd.weight")[-2:][0],
        "pooling_kernel_size": settings.size(SCALE, _USUAL_POOLING),
        "default_output_length": _SOFT_TOKENS,
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in tensors,
        "standardize": "v.std_bias" in tensors,
    }
    tokens = {f"{x}_token_{'index' if x == 'eoa' else 'id'}": each for x, each in ids.items()}
    return {"vision_config": vision, "audio_config": None, **tokens}


def _text_config(text: Config, settings: ModelSettings) -> Config:
    if "use_bidirectional_attention" in text or text.get("hidden_size_per_layer_input"):
        return {}
    settings.assume("an image's tokens see each other, as in the large Gemma4 models")
    return {"use_bidirectional_attention": "vision"}


def _processor(settings: ModelSettings) -> Config:
    settings.assume(f"an image has at most {_SOFT_TOKENS} tokens")
    pooling = settings.size(SCALE, _USUAL_POOLING)
    shared = {"patch_size": settings.size(PATCH), "pooling_kernel_size": pooling}
    shared |= {
        "do_rescale": True,
        "do_normalize": False,
    }  # vLLM does not know the class's defaults.
    return {
        "processor_class": "Gemma4Processor",
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", **shared},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor", **shared},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }


def _as_linear(kernel: Parameter) -> Parameter:
    """The converter makes it a convolution, with the colours first."""
    rows = kernel.changed(lambda values: values.movedim(1, -1).contiguous())
    return rows.reshaped(kernel.shape[0], math.prod(kernel.shape[1:]))


def _restore(parameters: Parameters, settings: ModelSettings) -> None:
    parameters.change(r"\.input_proj\.weight", _as_linear)
    parameters.change("|".join(_BOUNDS), lambda x: x.reshaped() if x.shape == (1,) else x)
    if not has_width_for_blocks(settings):
        parameters.change(r"\.linear\.weight", Parameter.in_floats)


PROJECTORS = {
    "gemma4v": Projector(
        {"gemma4": ImageModelClass("gemma4", "Gemma4ForConditionalGeneration")},
        "vision_tower.encoder.layers",
        _NAMES,
        _OUTER,
        _TOKENS,
        _config,
        _processor,
        _text_config,
        _restore,
        unused=("a.", "mm.a."),
    )
}
