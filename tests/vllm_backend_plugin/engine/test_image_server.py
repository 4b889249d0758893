"""The published SmolVLM-256M-Instruct, against transformers and through the OpenAI API."""

import base64
import io
import struct
import zlib

import openai
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor
from vllm.engine.arg_utils import EngineArgs

from server import serve
from support.engines import as_tensor, engine, generate
from support.images import SMOLVLM

pytestmark = pytest.mark.slow
ONE_TILE = ["--mm-processor-kwargs", '{"do_image_splitting": false}']


def png(colour):
    image, file = Image.new("RGB", (300, 300), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((50, 50, 250, 250), fill=colour)
    image.save(file, "PNG")
    return file.getvalue()


def claiming_to_be(side):
    header = b"IHDR" + struct.pack(">II", side, side) + png("red")[24:29]
    return png("red")[:12] + header + struct.pack(">I", zlib.crc32(header)) + png("red")[33:]


@pytest.mark.shows("Float", family="SmolVLM", real=True)
def test_float32_matches_transformers():
    image, one_tile = Image.open(io.BytesIO(png("red"))), {"do_image_splitting": False}
    processor = AutoProcessor.from_pretrained(SMOLVLM, **one_tile)
    content = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
    chat = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    options = {"max_model_len": 512, "max_num_batched_tokens": 512, "mm_processor_kwargs": one_tile}
    with engine(SMOLVLM, dtype="float32", **options) as llm:
        prompt = {"prompt": text, "multi_modal_data": {"image": image}}
        scoring = {"logprobs": -1, "detokenize": False, "temperature": 0}
        (result,) = generate(llm, [prompt], max_tokens=8, **scoring)
    (answer,) = result.outputs
    oracle = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    inputs = processor(text=text, images=image, return_tensors="pt")
    expected = oracle.generate(
        **inputs,
        max_new_tokens=8,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert [*result.prompt_token_ids, *answer.token_ids] == expected.sequences[0].tolist()
    logprobs = torch.cat(expected.logits).log_softmax(-1)
    assert (as_tensor(answer.logprobs) - logprobs).abs().max() < 2e-3


@pytest.mark.shows("PP", family="SmolVLM", result="Refused")
def test_pipeline_stages_are_refused():
    with pytest.raises((ValueError, NotImplementedError), match=r"(?i)pipeline"):
        EngineArgs(SMOLVLM, pipeline_parallel_size=2).create_engine_config()


@pytest.mark.parametrize(
    "options",
    [
        [],
        pytest.param(
            ["--quantization", "smoothquant"],
            marks=pytest.mark.shows("Int8", family="SmolVLM", real=True),
        ),
    ],
    ids=["float", "int8"],
)
def test_it_describes_pictures_and_turns_away_bad_ones(options, tmp_path):
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with serve([SMOLVLM, *ONE_TILE, *options], tmp_path / "log", environment) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)

        def describe(file):
            url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
            content = [
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "text", "text": "Describe this picture."},
            ]
            messages = [{"role": "user", "content": content}]
            answer = client.chat.completions.create(
                model=SMOLVLM, messages=messages, temperature=0, max_tokens=40
            )
            return answer.choices[0].message.content.lower()

        for bad in (b"no image", png("red")[:200], claiming_to_be(100_000)):
            with pytest.raises(openai.BadRequestError):
                describe(bad)
        for colour in ("red", "blue"):
            assert {colour, "circle"} <= set(describe(png(colour)).replace(".", " ").split())
        assert "runs on the fused decoder" in server.log.read_text()
