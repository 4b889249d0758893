"""Answers `verbose_json` with the very words of `json`, and times them in a second pass.

Asked for timestamps and words at once, Whisper says other words, and leaves out those of a segment
that the end of its 30 s cuts short.
"""

import asyncio
import json
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import cache, partial
from statistics import fmean
from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.utils import random_uuid

from vllm_backend_models.families import transcribes
from vllm_backend_models.families.whisper import prompt as whisper
from vllm_backend_plugin.patching import Method, PatchSet

SEGMENT_PATCHES = PatchSet(
    "vLLM's verbose_json keeps only the words that a timestamp closes, and cannot be streamed."
)
_SERVING = "vllm.entrypoints.speech_to_text.base.serving.SpeechToTextBaseServing"
_DONE = "data: [DONE]\n\n"

Transcripts = Sequence[Sequence[int]]
"""The tokens of each piece that vLLM has cut a sound into."""


@SEGMENT_PATCHES.wraps(f"{_SERVING}._preprocess_verbose_prompt")
def _prompt_without_timestamps(original: Method, self: Any, prompt: Any) -> Any:
    return prompt if transcribes(self.model_config.hf_config) else original(self, prompt)


@SEGMENT_PATCHES.wraps(f"{_SERVING}._get_verbose_segments")
def _one_segment_per_piece(original: Method, self: Any, tokens: Any, **options: Any) -> Any:
    if not transcribes(self.model_config.hf_config):
        return original(self, tokens, **options)
    whole = _segment(self.tokenizer, _text_tokens(self, tokens), [], start=0, end=0)
    return [options["segment_class"](id=0, seek=0, temperature=0, **whole)]


@SEGMENT_PATCHES.wraps(f"{_SERVING}._create_speech_to_text")
async def _add_segments(
    original: Method, self: Any, audio_data: bytes, request: Any, **options: Any
) -> Any:
    if request.response_format != "verbose_json" or not transcribes(self.model_config.hf_config):
        return await original(self, audio_data, request, **options)
    timed = partial(_time_transcripts, self, audio_data, request)
    if request.stream:
        request.response_format = "json"
        stream = partial(_stream, self, options["stream_generator_method"], timed)
        options["stream_generator_method"] = stream
        return await original(self, audio_data, request, **options)
    response = await original(self, audio_data, request, **options)
    if pieces := getattr(response, "segments", None):  # An error has none.
        segments = (await timed([piece.tokens for piece in pieces]))["segments"]
        response.segments = [type(pieces[0])(**each) for each in segments]
    return response


async def _stream(
    serving: Any,
    stream_text: Callable[..., AsyncIterator[str]],
    timed: Callable[[Transcripts], Awaitable[dict[str, Any]]],
    request: Any,
    pieces: list[AsyncIterator[Any]],
    *args: Any,
) -> AsyncIterator[str]:
    """Streams the text as `json` does. The last event is like the others, but has the segments."""
    transcripts: list[list[int]] = [[] for _ in pieces]

    async def noted(piece: AsyncIterator[Any], tokens: list[int]) -> AsyncIterator[Any]:
        async for result in piece:
            tokens += _text_tokens(serving, result.outputs[0].token_ids)
            yield result

    latest = _DONE
    async for event in stream_text(request, list(map(noted, pieces, transcripts)), *args):
        if event != _DONE:
            yield (latest := event)
    if "error" not in (last := json.loads(latest.removeprefix("data: "))):
        try:
            last |= {"choices": [{"delta": {"content": ""}}]} | await timed(transcripts)
            yield f"data: {json.dumps(last)}\n\n"
        except Exception as error:  # The stream has its 200 already.
            yield f"data: {serving.create_streaming_error_response(error)}\n\n"
    yield _DONE


async def _time_transcripts(
    serving: Any, audio_data: bytes, request: Any, transcripts: Transcripts
) -> dict[str, Any]:
    """Returns the fields that `verbose_json` has beside the text."""
    # Without the client's prompt, the context has more room for timestamps.
    prompts, duration, starts = await serving._preprocess_speech_to_text(
        request.model_copy(update={"prompt": ""}), audio_data, random_uuid()
    )
    unspaced = request.language in serving.model_cls.no_space_languages
    pieces = zip(prompts, transcripts, starts, [*starts[1:], duration], strict=True)
    timed = await asyncio.gather(*(_time_piece(serving, unspaced, *each) for each in pieces))
    segments = [each | {"temperature": request.temperature} for piece in timed for each in piece]
    numbered = [{"id": index} | each for index, each in enumerate(segments)]
    return {"language": request.language, "duration": duration, "segments": numbered}


async def _time_piece(
    serving: Any, unspaced: bool, prompt: Any, text: Sequence[int], start: float, end: float
) -> list[dict[str, Any]]:
    if not text:
        return []
    decoder = prompt["decoder_prompt"]
    decoder["prompt_token_ids"] = decoder["prompt_token_ids"][:-1]  # It is <|notimestamps|>.
    params = SamplingParams(
        temperature=0,
        max_tokens=None,
        logprobs=0,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        extra_args={whisper.WORDS_TO_TIME: _words(serving.tokenizer, text, unspaced)},
    )
    results = serving.engine_client.generate(prompt, params, f"segments-{random_uuid()}")
    (output,) = [each async for each in results][-1].outputs

    timestamps = _vocabulary(serving).timestamps
    times: list[float] = []
    counts: list[int] = []  # of the text's tokens before each time
    logprobs: list[float] = []
    for token, scores in zip(output.token_ids, output.logprobs, strict=True):
        if token in timestamps:
            times.append(min(start + timestamps.index(token) * whisper.SECONDS_PER_TIMESTAMP, end))
            counts.append(len(logprobs))
        elif len(logprobs) < len(text):
            logprobs.append(scores[token].logprob)
    if len(times) % 2 or counts[-1:] != [len(text)]:  # The context was full before the text's end.
        if len(times) % 2 == 0:
            times, counts = [*times, times[-1] if times else start], [*counts, len(logprobs)]
        times, counts = [*times, end], [*counts, len(text)]
    return [
        {"seek": int(start)} | _segment(serving.tokenizer, text[i:j], logprobs[i:j], *span)
        for i, j, *span in zip(counts[::2], counts[1::2], times[::2], times[1::2], strict=True)
    ]


def _text_tokens(serving: Any, tokens: Sequence[int]) -> list[int]:
    return list(filter(_vocabulary(serving).is_text, tokens))


@cache
def _vocabulary(serving: Any) -> whisper.Vocabulary:
    return whisper.Vocabulary.of(serving.model_config)


def _words(tokenizer: Any, text: Sequence[int], unspaced: bool) -> list[list[int]]:
    """Groups the tokens that no segment may end between, such as the bytes of one character."""
    words = [[text[0]]]
    for token in text[1:]:
        piece = tokenizer.decode([token], clean_up_tokenization_spaces=False)
        whole = unspaced and not tokenizer.decode(words[-1]).endswith("\N{REPLACEMENT CHARACTER}")
        if piece.startswith(" ") or whole:
            words.append([])
        words[-1].append(token)
    return words


def _segment(
    tokenizer: Any, tokens: Sequence[int], logprobs: Sequence[float], start: float, end: float
) -> dict[str, Any]:
    text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return {
        "start": round(start, 3),
        "end": round(end, 3),
        "text": text,
        "tokens": tokens,
        "avg_logprob": fmean(logprobs or [0]),
        "compression_ratio": len(text.encode()) / len(zlib.compress(text.encode())),
    }
