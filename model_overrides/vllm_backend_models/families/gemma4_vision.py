from dataclasses import replace

from vllm_backend_models.families import gemma4

FAMILY = replace(
    gemma4.FAMILY,
    name="Gemma4 with images",
    architectures=("Gemma4ForConditionalGeneration",),
    encoders=("vision_tower", "embed_vision"),
    decoder="language_model.model",
)
