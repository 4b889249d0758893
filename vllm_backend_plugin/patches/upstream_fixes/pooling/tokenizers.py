"""The tokenizer of a pooling model: in lower case if asked, and truncating from either side."""

from copy import copy
from dataclasses import replace
from typing import Any

from vllm_backend_plugin.patches.upstream_fixes.clipping import kept_tokens
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.weights.sources.sentence_transformers.pipeline import pipeline_of

LOWER_CASE_PATCHES = PatchSet(
    "For do_lower_case, vLLM adds special tokens that the model has no rows for, and it leaves a "
    "reranker's texts as they are."
)


@LOWER_CASE_PATCHES.wraps("vllm.tokenizers.hf.get_sentence_transformer_tokenizer_config")
def _keep_special_tokens(_original: Method, *_args: Any) -> None:
    return None


@LOWER_CASE_PATCHES.wraps("vllm.renderers.hf.HfRenderer._prepare_tokenizer")
def _add_lowercasing(original: Method, self: Any, tokenizer: Any) -> None:
    from tokenizers.normalizers import Lowercase, Sequence

    original(self, tokenizer)
    if (pipeline := pipeline_of(self.model_config)) and pipeline.inputs.lower_case:
        backend = tokenizer.backend_tokenizer
        others = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = Sequence([Lowercase(), *others])


def truncating_from(side: str, renderer: Any) -> Any:
    """Returns the renderer's tokenizer, or a twin of it, since no call can choose the side.

    A tokenizer that truncates for itself keeps its special tokens. Given a side, vLLM does not
    always keep them.
    """
    from vllm.tokenizers import cached_tokenizer_from_config
    from vllm.tokenizers.hf import maybe_make_thread_pool

    if side == renderer.tokenizer.truncation_side:
        return renderer.tokenizer
    if not hasattr(renderer, "twin_tokenizer"):
        twin = copy(cached_tokenizer_from_config(renderer.model_config, truncation_side=side))
        renderer._prepare_tokenizer(twin)
        renderer.twin_tokenizer = maybe_make_thread_pool(twin)
    return renderer.twin_tokenizer


def with_usual_side(params: Any, model_config: Any) -> Any:
    """Gives vLLM's `TokenizeParams` the checkpoint's side, unless the request has chosen one."""
    pipeline = pipeline_of(model_config)
    if pipeline and pipeline.inputs.truncation_side == "left" and not params.truncation_side:
        return replace(params, truncation_side="left")
    return params


def may_be_truncated(tokens: list[int], params: Any) -> bool:
    return len(tokens) == kept_tokens(params) and params.pad_prompt_tokens is None


def restore_ending(tokens: list[int], first: list[int], second: list[int]) -> None:
    """Writes a template's ending over the last of `tokens`, from which truncation has cut it.

    The ending is what the template's tokens for two different texts have in common at their end.
    """
    for back in range(1, min(map(len, (tokens, first, second))) + 1):
        if first[-back] != second[-back]:
            break
        tokens[-back] = first[-back]
