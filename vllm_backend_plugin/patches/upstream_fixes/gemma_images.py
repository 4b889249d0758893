"""Puts images and sounds into Gemma's prompts as transformers does."""

from itertools import pairwise
from typing import Any

from torch import Tensor

from vllm_backend_plugin.patching import Method, PatchSet

NEWLINE_PATCHES = PatchSet("vLLM cannot find an image of Gemma3's that one newline follows.")
PAD_PATCHES = PatchSet("vLLM takes Gemma4's pad token for token 0, and fine-tunes often move it.")


@NEWLINE_PATCHES.wraps(
    "vllm.model_executor.models.gemma3_mm.Gemma3MultiModalProcessor._find_mm_placeholders"
)
def _find_images(original: Method, self: Any, new_token_ids: list[int], *args: Any) -> Any:
    """Finds an image even where its two closing newlines form one token with a third."""
    two, three = self.info.get_tokenizer().convert_tokens_to_ids(["\n\n", "\n\n\n"])
    ending = self.info.get_hf_config().eoi_token_index, three
    tokens = [two if pair == ending else pair[1] for pair in pairwise([None, *new_token_ids])]
    return original(self, tokens, *args)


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
