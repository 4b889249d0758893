"""The published whisper-tiny says the same in every format, and `verbose_json` times it."""

import json
import random
import re
from itertools import pairwise

import httpx
import numpy as np
import pytest
import soundfile
from transformers import AutoTokenizer, pipeline
from vllm.config import ModelConfig

from server import serve
from support.speech import RATE, SENTENCE, SOUND, WHISPER, WORDS, saved
from vllm_backend_models.families.whisper.prompt import Vocabulary
from vllm_backend_plugin.conversion.samples import SPEECH

UNTIMED = soundfile.read(SPEECH / "calibration_2.ogg", dtype="float32")[0]
"""Left to itself, whisper-tiny closes none of this with a timestamp."""
LONG = np.concatenate([UNTIMED, soundfile.read(SPEECH / "calibration_1.ogg")[0], SOUND], dtype="f")


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    log, environment = (
        tmp_path_factory.mktemp("speech") / "log",
        {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
    )
    with (
        serve([WHISPER, "--kv-cache-memory-bytes=200000000"], log, environment) as server,
        httpx.Client(base_url=f"{server.url}/v1/audio", timeout=600, trust_env=False) as client,
    ):

        def post(sound, route="transcriptions", **form):
            data = {k: v for k, v in ({"language": "en"} | form).items() if v is not None}
            return client.post(route, data=data, files={"file": saved(sound)})

        yield post


def answer(post, sound, **form):
    """A stream's events are put together as the whole answer would be."""
    response = post(sound, **form).raise_for_status()
    if not form.get("stream"):
        return response.json()
    events = [
        json.loads(each) for each in re.findall(r"^data: (\{.*)$", response.text, re.MULTILINE)
    ]
    return events[-1] | {"text": "".join(each["choices"][0]["delta"]["content"] for each in events)}


def timed(post, sound, text, **form):
    """Returns the segments, which must have all of that text, in order and within the sound."""
    verbose = answer(post, sound, response_format="verbose_json", **form)
    segments = verbose["segments"]
    assert verbose["text"] == text
    assert "".join(each["text"] for each in segments).split() == text.split()
    assert [each["id"] for each in segments] == list(range(len(segments)))
    times = [0, *(each[end] for each in segments for end in ("start", "end")), verbose["duration"]]
    assert all(earlier <= later + 1e-3 for earlier, later in pairwise(times))
    return segments


def test_no_word_is_lost(post):
    text = answer(post, UNTIMED)["text"]
    assert len(text.split()) > 60
    ends = [each["end"] for each in timed(post, UNTIMED, text)]
    assert ends[:5] == pytest.approx([4.9, 7.18, 12.86, 15.46, 18.1], abs=0.3)  # transformers'


def test_a_stream_of_several_pieces_ends_with_their_segments(post):
    sound = np.concatenate([SENTENCE, np.zeros(26 * RATE, "f"), SENTENCE])
    first, *_, last = timed(post, sound, answer(post, sound)["text"], stream=True)
    assert [WORDS in each["text"] for each in (first, last)] == [True, True]
    assert (first["start"], last["start"]) == pytest.approx((0, 29.5), abs=0.6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_many_cuts(post, seed):
    draw = random.Random(seed)
    seconds = draw.uniform(*draw.choice([(0.3, 3), (3, 30), (3, 30), (29, 31), (31, 74)]))
    start = draw.randrange(max(len(LONG) - int(seconds * RATE), 1))
    sound = LONG[start : start + int(seconds * RATE)]
    form = {"route": "translations"} if seed % 4 == 0 else {}
    text = answer(post, sound, **form)["text"]
    assert text.strip()
    assert answer(post, sound, response_format="text", **form)["text"] == text
    for stream in (False, True):
        timed(post, sound, text, stream=stream, **form)


@pytest.mark.slow
def test_the_times_are_near_transformers(post):
    oracle = pipeline("automatic-speech-recognition", WHISPER)
    options = {"language": "en", "num_beams": 1}
    chunks = oracle(SOUND.copy(), return_timestamps=True, generate_kwargs=options)["chunks"]
    segments = timed(post, SOUND, answer(post, SOUND)["text"])
    assert len(segments) == len(chunks) > 2
    for segment, chunk in zip(segments, chunks, strict=True):
        assert (segment["start"], segment["end"]) == pytest.approx(chunk["timestamp"], abs=0.3)


@pytest.mark.slow
def test_a_long_prompt_leaves_room_for_the_transcript(post):
    assert WORDS in answer(post, SENTENCE, prompt="The town is old. " * 88)["text"]


@pytest.mark.slow
def test_a_transcript_that_fills_the_context_is_timed_too(post):
    text = answer(post, SENTENCE, ignore_eos=True)["text"]  # It loops.
    assert timed(post, SENTENCE, text, ignore_eos=True, stream=True)


@pytest.mark.parametrize(
    ("field", "value"),
    [("timestamp_granularities[]", "word"), ("hotwords", "bridge"), ("to_language", "de")],
)
def test_what_whisper_would_ignore_is_refused(post, field, value):
    response = post(SENTENCE, **{field: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field.strip("[]"))


def test_the_spoken_language_may_be_asked_for_before_it_is_found(post):
    assert WORDS in answer(post, SENTENCE, language=None, to_language="en")["text"]


def test_tokens_that_a_fine_tune_adds_are_text_and_move_no_time():
    model = ModelConfig(WHISPER, hf_overrides={"vocab_size": 51_865 + 7})
    vocabulary, tokenizer = Vocabulary.of(model), AutoTokenizer.from_pretrained(WHISPER)
    ends = [vocabulary.timestamps[0], vocabulary.timestamps[-1]]
    assert tokenizer.convert_ids_to_tokens(ends) == ["<|0.00|>", "<|30.00|>"]
    assert [token for token in range(50_256, 52_000) if vocabulary.is_text(token)] == [
        50_256,
        *range(51_865, 51_872),
    ]
