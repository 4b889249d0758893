"""Mllama (Llama 3.2 Vision). Its modules are in model.py, which is slow to import."""

from collections.abc import Sequence
from typing import Any

from vllm_backend_errors import RefusalError
from vllm_backend_models.families.mllama.cross_attention import (
    CrossAttention,
    CrossAttentionDecoderLayer,
)
from vllm_backend_models.spec import Attention, Family, Layer, Mlp, Prompts


def _layer(config: Any, index: int) -> Layer:
    if index in config.cross_attention_layers:
        mixer = CrossAttention(config.image_token_index)
        return CrossAttentionDecoderLayer(mixer, Mlp(config.hidden_act))
    return Layer(Attention(), Mlp(config.hidden_act))


def _check_prompt(config: Any, tokens: Sequence[int], images: int) -> None:
    if (marks := tokens.count(config.image_token_index)) != images:
        raise RefusalError(
            f"The prompt has {marks} <|image|> tokens for {images} images. Mllama takes one image "
            "with one such token, or none."
        )


def _make_encoder_decoder(config: Any) -> None:
    vision, text = config.vision_config, config.get_text_config()
    config.is_encoder_decoder = True
    # vLLM makes room in each request's block table for this many tokens of an image.
    tile = (vision.image_size // vision.patch_size) ** 2 + 1
    config.max_source_positions = vision.max_num_tiles * tile
    text.tie_word_embeddings = False  # The embedding has more rows.
    text.image_token_index = config.image_token_index


FAMILY = Family(
    "Mllama",
    architectures=("MllamaForConditionalGeneration",),
    layer=_layer,
    decoder="language_model.model",
    encoders=("vision_model", "multi_modal_projector"),
    prompts=Prompts(check=_check_prompt),
    definition=f"{__name__}.model:MllamaForConditionalGeneration",
    amend_config={"mllama": _make_encoder_decoder},
)
