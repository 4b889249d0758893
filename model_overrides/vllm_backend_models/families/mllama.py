from collections.abc import Sequence
from typing import Any

from vllm_backend_models.family import Family


def _check_prompt(config: Any, tokens: Sequence[int], images: int) -> None:
    if (marks := tokens.count(config.image_token_index)) != images:
        raise ValueError(
            f"The prompt has {marks} <|image|> tokens for {images} images. Mllama takes one image "
            "with one such token, or none."
        )


MLLAMA = Family(
    "Mllama",
    architectures=("MllamaForConditionalGeneration",),
    definition="mllama:MllamaForConditionalGeneration",
    encoders=("vision_model", "multi_modal_projector"),
    check_prompt=_check_prompt,
    decoder="language_model.model",
)
