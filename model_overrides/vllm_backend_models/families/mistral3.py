from vllm_backend_models.families import mistral
from vllm_backend_models.spec import Family

FAMILY = Family(
    "Mistral 3",
    architectures=("Mistral3ForConditionalGeneration",),
    layer=mistral.FAMILY.layer,
    encoders=("vision_tower", "multi_modal_projector"),
    decoder="language_model.model",
)
