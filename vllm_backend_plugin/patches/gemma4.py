"""Gives the tokens of images and sounds, in Gemma4's small models, transformers' layer inputs."""

from typing import Any

from torch import Tensor

from vllm_backend_plugin.patches.registry import Method, PatchSet

PAD_PATCHES = PatchSet("vLLM takes Gemma4's pad token for token 0, and fine-tunes often move it.")


@PAD_PATCHES.wraps(
    "vllm.model_executor.models.gemma4_mm.Gemma4ForConditionalGeneration.embed_input_ids"
)
def _embed_media_as_padding(
    original: Method, self: Any, input_ids: Tensor, *args: Any, **options: Any
) -> Tensor:
    embeddings = original(self, input_ids, *args, **options)
    pad, is_media = self.config.text_config.pad_token_id, options.get("is_multimodal")
    if pad and self.per_layer_embeddings is not None and is_media is not None and is_media.any():
        rows = self.per_layer_embeddings[: len(input_ids)]
        padding = self.language_model.model.get_per_layer_inputs(input_ids.new_tensor([pad]))
        rows[is_media] = padding.view_as(rows[0]).to(rows)
    return embeddings
