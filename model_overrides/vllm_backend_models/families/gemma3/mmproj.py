"""The `gemma3` projector."""

from collections.abc import Mapping

from vllm_backend_models.families.llama.mmproj import (
    SIGLIP,
    siglip_config,
    siglip_outer_names,
    tokens_in_tile,
)
from vllm_backend_models.gguf.parameters import Parameter, Parameters
from vllm_backend_models.gguf.projector import (
    SIDE,
    ImageModelClass,
    Projector,
    has_width_for_blocks,
    pixel_statistics,
)
from vllm_backend_models.gguf.settings import Config, ModelSettings

_USUAL_SCALE = 4
_OUTER = siglip_outer_names("vision_tower.vision_model") | {
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
}
# Early files lack the image's token. Any other serves, since its embedding is never used.
_TOKENS = {
    "boi": ("<start_of_image>",),
    "eoi": ("<end_of_image>",),
    "image": ("<image_soft_token>", "<unk>"),
}


def _config(settings: ModelSettings, ids: Mapping[str, int]) -> Config:
    return {
        "vision_config": siglip_config(settings) | {"vision_use_head": False},
        "mm_tokens_per_image": tokens_in_tile(settings, _USUAL_SCALE),
        **{f"{role}_token_index": token for role, token in ids.items()},
    }


def _processor(settings: ModelSettings) -> Config:
    return {
        "processor_class": "Gemma3Processor",
        "image_seq_length": tokens_in_tile(settings, _USUAL_SCALE),
        "image_processor": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": dict.fromkeys(("height", "width"), settings.size(SIDE)),
            **pixel_statistics(settings),
        },
    }


def _restore(parameters: Parameters, settings: ModelSettings) -> None:
    parameters.change_values(r"\.mm_soft_emb_norm\.weight", lambda weight: weight - 1)
    if not has_width_for_blocks(settings):
        parameters.change(r"\.fc[12]\.weight", Parameter.in_floats)


PROJECTORS = {
    "gemma3": Projector(
        {"gemma3": ImageModelClass("gemma3", "Gemma3ForConditionalGeneration")},
        "vision_tower.vision_model.encoder.layers",
        SIGLIP,
        _OUTER,
        _TOKENS,
        _config,
        _processor,
        restore=_restore,
    )
}
