"""Refuses, by name, the options that vLLM would accept and then ignore."""

from collections.abc import Iterator
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from vllm_backend_models.families import transcribes
from vllm_backend_plugin.patching import Method, PatchSet

OPTION_PATCHES = PatchSet("vLLM silently drops most of a beam search's options, among others.")

_COMPLETION = "vllm.entrypoints.openai.completion.protocol.CompletionRequest"
_CHAT = "vllm.entrypoints.openai.chat_completion.protocol.ChatCompletionRequest"
_SPEECH = "vllm.entrypoints.speech_to_text.base.serving.SpeechToTextBaseServing"
# Every other field is refused unless it has its default, so a new one of vLLM's is refused too.
_BEAM_SEARCH_OPTIONS = frozenset(
    (
        *("allowed_token_ids", "ignore_eos", "include_stop_str_in_output", "logprobs"),
        *("max_tokens", "seed", "skip_special_tokens", "stream_interval", "watermarking"),
        # vLLM derives these from the others.
        *("output_kind", "output_text_buffer_length", "skip_clone", "skip_reading_prefix_cache"),
    )
)
# Beams are ranked by the model's own log-probabilities, which either of these asks for.
_UNSCALED = (None, 0, 1)


@OPTION_PATCHES.wraps(f"{_COMPLETION}.to_beam_search_params")
@OPTION_PATCHES.wraps(f"{_CHAT}.to_beam_search_params")
def _check_served_beam_search(
    original: Method, self: Any, max_tokens: int, default_sampling_params: Any = None
) -> Any:
    params = original(self, max_tokens, default_sampling_params)
    _refuse_for_beams(list(_ignored_by_beams(self, params)))
    params.temperature = 0  # Or each step would add a random candidate, whatever the seed.
    return params


def _ignored_by_beams(request: Any, beams: Any) -> Iterator[str]:
    neutral = {"n": 1, "temperature": 1, "length_penalty": 1, "echo": False}
    if request.top_k == -1:
        neutral["top_k"] = 0
    asked = request.model_copy(update=neutral).to_sampling_params(beams.max_tokens, {})
    plain = SamplingParams()
    for name in asked.__struct_fields__:
        ignored = name not in _BEAM_SEARCH_OPTIONS and not name.startswith("_")
        if ignored and getattr(asked, name) != getattr(plain, name):
            yield name
    if request.temperature not in _UNSCALED:
        yield "temperature"
    # The search scores twice as many tokens as it has beams, or else only the allowed ones.
    if not 0 <= (asked.logprobs or 0) <= (0 if beams.allowed_token_ids else 2 * beams.beam_width):
        yield "logprobs"


@OPTION_PATCHES.wraps(
    "vllm.entrypoints.generate.beam_search.offline.BeamSearchOfflineMixin.beam_search"
)
def _check_offline_beam_search(
    original: Method, self: Any, prompts: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    _refuse_for_beams([] if params.temperature in _UNSCALED else ["temperature"])
    if params.structured_outputs is not None:
        backend = self.llm_engine.vllm_config.structured_outputs_config.backend
        # vLLM's search can follow a grammar only if the engine names a backend for it.
        _refuse_for_beams(["structured_outputs"] if backend == "auto" else [])
    return original(self, prompts, params, *args, **kwargs)


def _refuse_for_beams(names: list[str]) -> None:
    if names:
        raise VLLMValidationError(
            f"Beam search cannot obey {', '.join(names)}. Leave that out, or sample instead.",
            parameter=names[0],
        )


@OPTION_PATCHES.wraps(f"{_COMPLETION}.to_sampling_params")
@OPTION_PATCHES.wraps(f"{_CHAT}.to_sampling_params")
def _check_sampling(original: Method, self: Any, *args: Any, **kwargs: Any) -> SamplingParams:
    if self.length_penalty != 1:
        raise VLLMValidationError(
            "Only beam search obeys it. Leave it out, or set use_beam_search.",
            parameter="length_penalty",
        )
    for name, value in (self.model_extra or {}).items():
        if name.startswith("guided_") and value is not None:
            raise VLLMValidationError(
                "vLLM no longer obeys it. Use structured_outputs or response_format.",
                parameter=name,
            )
    return original(self, *args, **kwargs)


@OPTION_PATCHES.wraps(f"{_SPEECH}._preprocess_speech_to_text")
async def _check_speech(
    original: Method, self: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    prepared = await original(self, request, *args, **kwargs)  # It finds the language.
    if transcribes(self.model_config.hf_config):
        words = "word" in getattr(request, "timestamp_granularities", ())
        written = "en" if self.task_type == "translate" else request.language
        other_language = request.to_language not in (None, "", written)
        for name, ignored, remedy in (
            ("timestamp_granularities", words, "Ask for the times of segments."),
            ("hotwords", request.hotwords, "Put them in the prompt."),
            ("to_language", other_language, "Translate to English."),
        ):
            if ignored:
                raise VLLMValidationError(f"Whisper cannot obey it. {remedy}", parameter=name)
    return prepared
