from vllm_backend_models.family import Family

QWEN2_VL = Family(
    "Qwen2-VL",
    architectures=("Qwen2VLForConditionalGeneration",),
    encoders=("visual",),
    decoder="language_model.model",
)
