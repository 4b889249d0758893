"""The `pixtral` projector of Mistral Small 3.1 and Ministral 3. Early text files are `llama`."""

from collections.abc import Mapping

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.projector import (
    HEADS,
    PATCH,
    SIDE,
    ImageModelClass,
    Projector,
    attention_names,
    encoder_config,
    pixel_statistics,
)
from vllm_backend_models.gguf.rotary import rotary_base
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import mlp_names

_MERGE = "vision.spatial_merge_size"
_NAMES = attention_names("attention", "o_proj") | mlp_names("feed_forward")
_NAMES |= {"ln1": "attention_norm", "ln2": "ffn_norm"}
_OUTER = {
    "v.patch_embd": "vision_tower.patch_conv",
    "v.pre_ln": "vision_tower.ln_pre",
    "mm.input_norm": "multi_modal_projector.norm",
    "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
    **{f"mm.{index}": f"multi_modal_projector.linear_{index}" for index in (1, 2)},
}


def _config(settings: ModelSettings, ids: Mapping[str, int]) -> Config:
    if not settings.has(_MERGE):
        raise RefusalError(
            f"{settings.model.path} merges no patches, as in Pixtral 12B, whose images "
            "vllm-backend-plugin cannot read from GGUF. Serve its Hugging Face checkpoint."
        )
    vision = encoder_config(settings) | {
        "model_type": "pixtral",
        "image_size": settings.size(SIDE),
        "hidden_act": "silu" if settings.take("use_silu", bool, False) else "gelu",
        "rope_theta": rotary_base(settings),
    }
    return {
        "vision_config": vision,
        "spatial_merge_size": settings.size(_MERGE),
        "multimodal_projector_bias": "mm.1.bias" in settings.model.tensors,
        "image_token_index": ids["image"],
    }


def _processor(settings: ModelSettings) -> Config:
    patch = {"patch_size": settings.size(PATCH)}
    images = {"size": {"longest_edge": settings.size(SIDE)}, **patch, **pixel_statistics(settings)}
    return patch | {
        "processor_class": "PixtralProcessor",
        "spatial_merge_size": settings.size(_MERGE),
        "image_processor": {"image_processor_type": "PixtralImageProcessor", **images},
    }


def _restore(parameters: Parameters, settings: ModelSettings) -> None:
    """Moves the rows of each rotary pair half a head apart again."""
    pairs = settings.size(HEADS), -1, 2
    parameters.change_values(
        r"\.[qk]_proj\.weight", lambda rows: rows.unflatten(0, pairs).transpose(1, 2).flatten(0, 2)
    )


PROJECTORS = {
    "pixtral": Projector(
        dict.fromkeys(
            ("mistral3", "llama"), ImageModelClass("mistral3", "Mistral3ForConditionalGeneration")
        ),
        "vision_tower.transformer.layers",
        _NAMES,
        _OUTER,
        {"image": ("[IMG]",), "image_break": ("[IMG_BREAK]",), "image_end": ("[IMG_END]",)},
        _config,
        _processor,
        restore=_restore,
        unused=("v.token_embd.img_break",),  # It repeats a row of the text's embedding.
    )
}
