"""The `idefics3` projector, of SmolVLM and Idefics3, whose text is a Llama."""

from collections.abc import Mapping

from vllm_backend_models.gguf.projector import (
    EPSILON,
    PATCH,
    SIDE,
    ImageModelClass,
    Projector,
    attention_names,
    encoder_config,
    pixel_statistics,
)
from vllm_backend_models.gguf.settings import Config, ModelSettings

SIGLIP = attention_names("self_attn", "out_proj") | {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
SCALE = "vision.projector.scale_factor"


def siglip_outer_names(path: str) -> dict[str, str]:
    return {
        "v.patch_embd": f"{path}.embeddings.patch_embedding",
        "v.position_embd": f"{path}.embeddings.position_embedding",
        "v.post_ln": f"{path}.post_layernorm",
    }


def siglip_config(settings: ModelSettings) -> Config:
    own = {"image_size": settings.size(SIDE), "layer_norm_eps": settings.above(0, EPSILON)}
    return encoder_config(settings) | own


def tokens_in_tile(settings: ModelSettings, usual_scale: int | None = None) -> int:
    patches, scale = settings.size(SIDE) // settings.size(PATCH), settings.size(SCALE, usual_scale)
    if patches % scale:
        raise settings.invalid(SCALE, f"a divisor of the {patches} patches in a row")
    return (patches // scale) ** 2


def _config(settings: ModelSettings, ids: Mapping[str, int]) -> Config:
    return {
        "vision_config": siglip_config(settings),
        "scale_factor": settings.size(SCALE),
        "image_token_id": ids["image"],
    }


def _processor(settings: ModelSettings) -> Config:
    side = settings.size(SIDE)
    if not settings.has(key := "vision.preproc_image_size"):
        settings.assume("an image is cut into at most 4 by 4 tiles")
    return {
        "processor_class": "Idefics3Processor",
        "image_seq_len": tokens_in_tile(settings),
        "image_processor": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": settings.size(key, 4 * side)},
            "max_image_size": {"longest_edge": side},
            **pixel_statistics(settings),
        },
    }


PROJECTORS = {
    "idefics3": Projector(
        {"llama": ImageModelClass("idefics3", "Idefics3ForConditionalGeneration")},
        "model.vision_model.encoder.layers",
        SIGLIP,
        siglip_outer_names("model.vision_model")
        | {"mm.model.fc": "model.connector.modality_projection.proj"},
        {"image": ("<image>",), "fake_image": ("<fake_token_around_image>",)},
        _config,
        _processor,
    )
}
