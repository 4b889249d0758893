"""The published whisper-tiny, through the OpenAI API."""

from contextlib import contextmanager

import numpy as np
import openai
import pytest
from transformers import pipeline

from server import serve
from support.speech import RATE, SENTENCE, SOUND, WHISPER, WORDS, of_floats, saved

pytestmark = pytest.mark.slow


@contextmanager
def client_of(arguments, folder):
    with serve(arguments, folder / "log", {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module", params=[[], ["--quantization=smoothquant"]], ids=["float", "int8"])
def client(request, tmp_path_factory):
    with client_of([WHISPER, *request.param], tmp_path_factory.mktemp("speech")) as client:
        yield client


def transcribe(client, file, model=WHISPER, **options):
    return client.audio.transcriptions.create(model=model, file=file, temperature=0, **options)


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_s16le", 16_000, "mono"),
        ("wav", "pcm_mulaw", 8_000, "mono"),
        ("wav", "pcm_s24le", 96_000, "stereo"),
        ("wav", "pcm_f32le", 11_025, "5.1"),
        ("flac", "flac", 22_050, "stereo"),
        ("mp3", "mp3", 44_100, "stereo"),
        ("ipod", "aac", 44_100, "stereo"),
        ("ipod", "alac", 16_000, "stereo"),
        ("matroska", "pcm_s16le", 16_000, "stereo"),
        ("webm", "libopus", 48_000, "mono"),
    ],
    ids=str,
)
def test_ordinary_files(client, form):
    assert WORDS in transcribe(client, saved(SENTENCE, *form), language="en").text


def test_it_finds_the_language(client):
    assert WORDS in transcribe(client, saved()).text


def test_it_streams(client):
    chunks = transcribe(client, saved(), language="en", stream=True)
    text = "".join(each.choices[0]["delta"]["content"] for each in chunks)
    assert text == transcribe(client, saved(), language="en").text


def test_it_gives_the_times_of_segments(client):
    answer = transcribe(client, saved(), language="en", response_format="verbose_json")
    assert WORDS in answer.segments[0].text
    assert answer.segments[0].start < 1 < answer.segments[0].end < 7


def test_a_long_sound_is_cut_into_pieces(client):
    long = np.concatenate([SOUND[: 29 * RATE], np.zeros(RATE, "float32")] * 2 + [SENTENCE])
    assert transcribe(client, saved(long), language="en").text.count(WORDS) == 3


def test_a_model_that_knows_only_english(tmp_path):
    model = f"{WHISPER}.en"
    expected = pipeline("automatic-speech-recognition", model)(SOUND, num_beams=1)["text"]
    with client_of([model, "--dtype=float32"], tmp_path) as client:
        assert transcribe(client, of_floats(SOUND), model).text.strip() == expected.strip()
        with pytest.raises(openai.BadRequestError, match="only English"):
            transcribe(client, saved(), model, language="de")


BAD_FILES = {
    "empty": lambda: b"",
    "text": lambda: b"no sound" * 100,
    "cut in its header": lambda: saved()[:30],
    "cut before its index": lambda: saved(SENTENCE, "ipod", "aac")[:9000],
    "no samples": lambda: of_floats(SENTENCE[:0]),
    "not numbers": lambda: of_floats(SENTENCE * np.nan),
    "over 25 MiB": lambda: saved() + bytes(25 * 2**20),
    "over ten minutes": lambda: saved(np.zeros(602 * RATE, "float32"), "flac", "flac"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_a_400(client, name):
    with pytest.raises(openai.BadRequestError):
        transcribe(client, BAD_FILES[name](), language="en")
    assert WORDS in transcribe(client, saved(), language="en").text
