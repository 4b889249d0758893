"""Tries a model's encoders at start-up, since one that needs a GPU would end the server later."""

from typing import Any

from vllm.config import ModelConfig
from vllm.config.multimodal import (
    AudioDummyOptions,
    ImageDummyOptions,
    VideoDummyOptions,
)
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import TimingContext

from vllm_backend_errors import RefusalError
from vllm_backend_models.families import find_family

_SMALL = {
    "image": ImageDummyOptions(width=224, height=224),
    "video": VideoDummyOptions(num_frames=2, width=224, height=224),
    "audio": AudioDummyOptions(length=16_000),
}


def try_encoders(model: ModelConfig, encoder_runner: Any) -> None:
    """Runs each encoder on a dummy input, except a family's own, which are tested and slow."""
    family = find_family(model.hf_config)
    known = {"image", "video"} if family and family.encoders else set()
    known |= {family.tower.modality} if family and family.tower else set()
    processor = MULTIMODAL_REGISTRY.create_processor(model)
    for kind, limit in processor.info.allowed_mm_limits.items():
        if not limit or kind in known:
            continue
        try:
            inputs = processor.get_dummy_inputs(model.max_model_len, {kind: 1}, _SMALL)
            (item,) = processor.apply(inputs, TimingContext(enabled=False))["mm_kwargs"][kind]
            encoder_runner.execute_mm_encoder([(kind, item)])
        except Exception as error:
            raise RefusalError(
                f"The {kind} encoder of {model.model} does not run here: {error!r}. Add "
                "--language-model-only to serve text alone."
            ) from error
