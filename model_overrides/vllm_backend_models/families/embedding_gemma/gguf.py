"""The `gemma-embedding` architecture."""

from dataclasses import replace

from vllm.logger import init_logger

from vllm_backend_models.families.gemma3 import gguf as gemma3
from vllm_backend_models.gguf.settings import Config, ModelSettings

logger = init_logger(f"vllm.{__name__}")

_GEMMA3 = gemma3.ARCHITECTURES["gemma3"]


def _config(settings: ModelSettings) -> Config:
    if "dense_2.weight" not in settings.model.tensors:
        logger.warning(
            "%s lacks EmbeddingGemma's dense layers, so its vectors are not the original's. For "
            "those, convert it with --sentence-transformers-dense-modules.",
            settings.model.path.name,
        )
    return _GEMMA3.config(settings) | {"use_bidirectional_attention": True}


ARCHITECTURES = {
    "gemma-embedding": replace(
        _GEMMA3,
        classes={"gemma3_text": "Gemma3TextModel"},
        config=_config,
        outer_names={"token_embd": "embed_tokens", "output_norm": "norm"},
        layers="layers",
        is_encoder=True,
    )
}
