"""Generated requests for models with padded rows, images and audio. REQUEST_SEEDS sets how many."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.tokenizers import cached_tokenizer_from_config

from server import serve
from support import images
from support.generated_media import draw_chat, draw_transcription
from support.generated_requests import Model, check_response, draw_request, read_events
from support.speech import WHISPER

pytestmark = pytest.mark.slow
PADDED = Path(__file__).parents[2] / "fixtures/gguf/gemma3-Q4_0.gguf"
SAVE = {name: save for name, (save, _) in images.KINDS.items()}
SAVE["Gemma4 with sounds"] = partial(images.save_gemma4, small=True)
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@contextmanager
def client_of(model, folder, *options):
    arguments = [str(model), "--kv-cache-memory-bytes=200000000", *options]
    with (
        serve(arguments, folder / "log", {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as server,
        httpx.Client(base_url=f"{server.url}/v1", timeout=300, trust_env=False) as client,
    ):
        yield client


def assert_each_is_answered_or_refused(is_answered, seeds, least_share):
    faults, seeds = [], range(int(os.environ.get("REQUEST_SEEDS", seeds)))

    def noting_faults(seed):
        try:
            return is_answered(seed)
        except (AssertionError, httpx.HTTPError) as fault:
            faults.append(f"Seed {seed}: {fault!a:.300}")
            return False

    with ThreadPoolExecutor(8) as clients:
        answered = sum(clients.map(noting_faults, seeds))
    assert not faults, "\n".join(faults[:20])
    assert answered > least_share * len(seeds)


def search(checkpoint, folder, draw):
    config = EngineArgs(str(checkpoint)).create_model_config()
    tokenizer = cached_tokenizer_from_config(config)
    sizes = config.get_vocab_size(), config.max_model_len
    model = Model(*sizes, tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(["a", "b"]))
    with client_of(checkpoint, folder, "--chat-template", TEMPLATE) as client:

        def is_answered(seed):
            route, body = draw(seed, model, tokenizer.all_special_tokens)
            headers = {"Content-Type": "application/json"}
            response = client.post(route, content=json.dumps(body), headers=headers)
            return check_response(body, response, tokenizer, model)

        assert_each_is_answered_or_refused(is_answered, 400, least_share=0.2)


def test_a_padded_vocabulary(tmp_path):
    search(PADDED, tmp_path, lambda seed, model, _: draw_request(seed, model))


@pytest.mark.parametrize("family", SAVE)
def test_chats_with_media(family, tmp_path):
    SAVE[family](tmp_path)
    search(tmp_path, tmp_path, partial(draw_chat, hears="sounds" in family))


def test_transcriptions(tmp_path):
    with client_of(WHISPER, tmp_path) as client:

        def is_answered(seed):
            route, form, file = draw_transcription(seed)
            response = client.post(route, data=form, files={"file": file})
            if (events := read_events(form, response)) is None:
                return False
            if form["response_format"] == "verbose_json":
                deltas = (c["delta"]["content"] for e in events for c in e.get("choices", ()))
                text = "".join(deltas) if form["stream"] else events[0]["text"]
                timed = "".join(each["text"] for each in events[-1]["segments"])
                assert timed.strip(" \ufffd") == text.strip(" \ufffd")
            return True

        assert_each_is_answered_or_refused(is_answered, 150, least_share=0.25)
