from vllm_backend_models.families.qwen2_vl import qwen_tower
from vllm_backend_models.spec import Family, Mlp

FAMILY = Family(
    "Qwen2.5-VL",
    architectures=("Qwen2_5_VLForConditionalGeneration",),
    encoders=("visual",),
    tower=qwen_tower(Mlp),
    decoder="language_model.model",
)
