from vllm_backend_models.spec import Family

FAMILY = Family(
    "Qwen2.5-VL",
    architectures=("Qwen2_5_VLForConditionalGeneration",),
    encoders=("visual",),
    decoder="language_model.model",
)
