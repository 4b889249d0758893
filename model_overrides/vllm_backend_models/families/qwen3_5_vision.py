from vllm_backend_models.families import qwen3_5, qwen3_vl
from vllm_backend_models.spec import Family

FAMILY = Family(
    "Qwen3.5 with images",
    architectures=("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"),
    layer=qwen3_5.FAMILY.layer,
    mtp=qwen3_5.FAMILY.mtp,
    encoders=("visual",),
    tower=qwen3_vl.FAMILY.tower,
    decoder="language_model.model",
)
