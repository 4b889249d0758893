"""Scores a query and a document as sentence-transformers does, with a reranker or an embedder."""

from copy import copy
from dataclasses import replace
from typing import Any

from torch import Tensor

from vllm_backend_plugin.patches.upstream_fixes.clipping import clip, kept_tokens
from vllm_backend_plugin.patches.upstream_fixes.pooling.pairs import PairTokenizer
from vllm_backend_plugin.patches.upstream_fixes.pooling.tokenizers import (
    may_be_truncated,
    restore_ending,
    truncating_from,
    with_usual_side,
)
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.weights.sources.sentence_transformers.pipeline import pipeline_of

PAIR_PATCHES = PatchSet(
    "vLLM tokenizes all of a pair that it will truncate, or refuses it. It truncates away the "
    "pair's closing tokens, takes an empty document for none, and leaves out the default prompt."
)
SIMILARITY_PATCHES = PatchSet("vLLM compares embeddings by cosine, whatever the checkpoint says.")
_SCORING = "vllm.entrypoints.pooling.scoring"


@PAIR_PATCHES.wraps(f"{_SCORING}.io_processor.ScoringIOProcessor._validate_text_length")
def _accept_any_length(_original: Method, self: Any, num_chars: int, role: str) -> None:
    """Skips vLLM's character limit. Every text is clipped first, so only its tokens count."""


@PAIR_PATCHES.wraps(f"{_SCORING}.utils._truncate_text_to_tokens")
def _clip_first(original: Method, text: str, tokenizer: Any, max_tokens: int) -> Any:
    return original(clip(tokenizer, text, max_tokens, "right"), tokenizer, max_tokens)


@PAIR_PATCHES.wraps(f"{_SCORING}.io_processor.CrossEncoderIOProcessor.render")
def _render_pair(original: Method, self: Any, render_params: dict[str, Any]) -> Any:
    tokenizing = with_usual_side(render_params["tok_params"], self.model_config)
    pipeline, request = pipeline_of(self.model_config), dict(render_params)
    if pipeline and isinstance(request["data_1"], str):
        request["data_1"] = pipeline.inputs.default_prompt + request["data_1"]
    if kept_tokens(tokenizing) is None:
        return original(self, request)

    twin = copy(self)
    twin.tokenizer = truncating_from(tokenizing.truncation_side or "right", self.renderer)
    rendered = original(twin, request | {"tok_params": replace(tokenizing, truncation_side=None)})
    tokens = rendered["prompts"]["prompt_token_ids"]
    chat = pipeline and pipeline.inputs.chat
    restores = not chat or chat.options.get("restore_suffix", True)
    has_ending = _has_template(self, request["chat_template"]) and restores
    if has_ending and may_be_truncated(tokens, tokenizing):
        whole = replace(tokenizing, truncate_prompt_tokens=None)
        samples = (request | {"data_1": each, "data_2": each, "tok_params": whole} for each in "01")
        restore_ending(
            tokens, *(original(self, each)["prompts"]["prompt_token_ids"] for each in samples)
        )
    return rendered


def _has_template(processor: Any, chat_template: str | None) -> bool:
    return bool(chat_template or processor.saved_chat_template or processor.supports_score_template)


@PAIR_PATCHES.wraps(f"{_SCORING}.io_processor.CrossEncoderIOProcessor.get_score_prompt")
def _tokenize_pair(original: Method, self: Any, data_1: Any, data_2: Any, **options: Any) -> Any:
    tokenizer, encoding = self.tokenizer, options["encode_kwargs"]
    limits = options["max_tokens_per_query"], options["max_tokens_per_doc"]
    most, pair = encoding["max_length"], list(zip((data_1, data_2), limits, strict=True))
    is_plain = self.use_sep_token and not _has_template(self, options["chat_template"])
    if not (is_plain and isinstance(data_1, str) and isinstance(data_2, str)):
        # One with a limit of its own is clipped as that limit is applied.
        clipped = (each if limit else _clip_texts(tokenizer, each, most) for each, limit in pair)
        return original(self, *clipped, **options)

    from vllm.entrypoints.pooling.scoring.utils import truncate_text_to_tokens

    texts = [
        truncate_text_to_tokens(each, tokenizer, limit) if limit else each for each, limit in pair
    ]
    tokenize = PairTokenizer(tokenizer, most, encoding["add_special_tokens"], limits[1] > 0)
    prompt = tokenize(*texts)
    prompt["prompt_token_ids"] = prompt.pop("input_ids")
    return tokenizer.decode(prompt["prompt_token_ids"]), prompt


def _clip_texts(tokenizer: Any, content: Any, kept: int) -> Any:
    """Clips a text, or each text in a list of content parts."""
    if isinstance(content, str):
        return clip(tokenizer, content, kept, tokenizer.truncation_side)
    if isinstance(content, list):
        return [_clip_texts(tokenizer, part, kept) for part in content]
    if isinstance(text := content.get("text"), str):
        return content | {"text": _clip_texts(tokenizer, text, kept)}
    return content


@SIMILARITY_PATCHES.wraps(f"{_SCORING}.io_processor.BiEncoderIOProcessor._post_process")
def _compare_embeddings(original: Method, self: Any, outputs: list[Any], n_queries: int) -> Any:
    scored, pipeline = original(self, outputs, n_queries), pipeline_of(self.model_config)
    if pipeline and pipeline.embedding and pipeline.embedding.similarity != "cosine":
        for index, result in enumerate(scored):
            if result.error is None:
                pair = outputs[index % n_queries], outputs[n_queries + index]
                vectors = (each.outputs.data.float() for each in pair)
                result.outputs = _similarity(pipeline.embedding.similarity, *vectors)
    return scored


def _similarity(name: str, first: Tensor, second: Tensor) -> Tensor:
    """Returns the dot product or the negated distance, so that higher is always more similar."""
    return first @ second if name == "dot" else -first.dist(second, 1 if name == "manhattan" else 2)
