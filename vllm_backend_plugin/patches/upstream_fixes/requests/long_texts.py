"""Tokenizes only as much of a long prompt as the model can take."""

from copy import copy
from dataclasses import replace
from typing import Any

from vllm_backend_plugin.patches.upstream_fixes.clipping import clip_for, kept_tokens
from vllm_backend_plugin.patches.upstream_fixes.pooling.tokenizers import truncating_from
from vllm_backend_plugin.patching import Method, PatchSet

LONG_TEXT_PATCHES = PatchSet(
    "vLLM tokenizes all of a text that it will truncate or refuse, or else judges it by a count of "
    "characters, which can change the tokens that are kept."
)
_PARAMS = "vllm.renderers.params.TokenizeParams"


@LONG_TEXT_PATCHES.wraps(f"{_PARAMS}._text_len_check")
def _skip_length_check(_original: Method, self: Any, tokenizer: Any, text: str) -> str:
    return text


@LONG_TEXT_PATCHES.wraps(f"{_PARAMS}._get_text_truncation_offset")
def _no_truncation_offset(_original: Method, self: Any, tokenizer: Any, text: str) -> int:
    return 0


@LONG_TEXT_PATCHES.wraps("vllm.renderers.base.BaseRenderer._tokenize_text_prompt")
def _tokenize_clipped(original: Method, self: Any, prompt: Any, params: Any) -> Any:
    text, tokenizer = prompt["prompt"], self.get_tokenizer()
    side, truncates = params.truncation_side or tokenizer.truncation_side, kept_tokens(params)
    piece = clip_for(tokenizer, text, params, side)
    pools_text = self.model_config.runner_type == "pooling" and "multi_modal_data" not in prompt
    if truncates and pools_text:
        tokenizer = truncating_from(side, self)
        self, params = copy(self), replace(params, truncation_side=None)
        self.tokenizer = tokenizer
    tokenized, truncated = original(self, prompt | {"prompt": piece}, params)
    tokenized["prompt"] = text
    offset = len(text) - len(piece) if side == "left" else 0
    return self._apply_prompt_char_offset(tokenized, offset), truncated
