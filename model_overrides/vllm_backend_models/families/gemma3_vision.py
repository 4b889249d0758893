from dataclasses import replace

from vllm_backend_models.families import gemma3
from vllm_backend_models.families.smolvlm import siglip_layer
from vllm_backend_models.spec import Tower

FAMILY = replace(
    gemma3.FAMILY,
    name="Gemma3 with images",
    architectures=("Gemma3ForConditionalGeneration",),
    encoders=("vision_tower", "multi_modal_projector"),
    tower=Tower("vision_tower.vision_model.encoder", siglip_layer),
    decoder="language_model.model",
)
