from dataclasses import replace

from vllm_backend_models.families import gemma3

FAMILY = replace(
    gemma3.FAMILY,
    name="Gemma3 with images",
    architectures=("Gemma3ForConditionalGeneration",),
    encoders=("vision_tower", "multi_modal_projector"),
    decoder="language_model.model",
)
