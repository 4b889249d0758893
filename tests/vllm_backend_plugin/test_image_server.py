"""The published SmolVLM-256M-Instruct, through the OpenAI API."""

import base64
import io
import struct
import zlib

import openai
import pytest
from PIL import Image, ImageDraw

from server import serve

pytestmark = pytest.mark.slow
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = ["--mm-processor-kwargs", '{"do_image_splitting": false}']


def png(colour):
    image, file = Image.new("RGB", (300, 300), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((50, 50, 250, 250), fill=colour)
    image.save(file, "PNG")
    return file.getvalue()


def claiming_to_be(side):
    header = b"IHDR" + struct.pack(">II", side, side) + png("red")[24:29]
    return png("red")[:12] + header + struct.pack(">I", zlib.crc32(header)) + png("red")[33:]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([], marks=pytest.mark.shows("Float", family="SmolVLM", real=True)),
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
