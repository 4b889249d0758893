"""Each kind of image reaches a model as a viewer shows it, from a file or given to `LLM`."""

import io

import numpy as np
import pytest
from PIL import Image
from vllm.multimodal.media.image import ImageMediaIO
from vllm.multimodal.parse import MultiModalDataParser
from vllm.plugins import load_general_plugins

GREY = np.arange(256, dtype="uint8").reshape(8, 32)
DEEP = GREY.astype("uint16") * 257
ON_WHITE = np.where(GREY == 7, 255, GREY)
ORIENTATION, PHOTOMETRIC = 274, 262


def turned():
    exif = Image.Exif()
    exif[ORIENTATION] = 6  # A viewer turns it clockwise.
    return {"exif": exif}


def grey(mode="L"):
    return Image.fromarray(GREY).convert(mode)


def with_alpha(mode):
    image = grey()
    image.putalpha(Image.fromarray(GREY != 7))
    return image.convert(mode)


def of(samples, dtype=None):
    return Image.fromarray(samples.astype(dtype or samples.dtype))


# The image, its file's format and options, and what a viewer shows.
FILES = {
    "16-bit PNG": (of(DEEP), "PNG", {}, GREY),
    "16-bit TIFF": (of(DEEP), "TIFF", {}, GREY),
    "big-endian": (of(DEEP, ">u2"), "TIFF", {}, GREY),
    "16-bit PGM": (of(DEEP), "PPM", {}, GREY),
    "dark 16-bit": (of(DEEP // 257 // 16 * 257), "PNG", {}, GREY // 16),
    "16-bit negative": (of(~DEEP), "TIFF", {"tiffinfo": {PHOTOMETRIC: 0}}, GREY),
    "16-bit with tRNS": (of(DEEP), "PNG", {"transparency": 7 * 257}, ON_WHITE),
    "16-bit, turned": (of(DEEP), "PNG", turned(), np.rot90(GREY, -1)),
    "16-bit TIFF, turned": (of(DEEP), "TIFF", turned(), np.rot90(GREY, -1)),
    "32 bits that hold 8": (of(GREY // 2, "int32"), "TIFF", {}, GREY // 2),
    "32 bits that hold 16": (of(DEEP, "int32"), "TIFF", {}, GREY),
    "32 bits, signed": (of(GREY.astype("int32") * 1000 - 5000), "TIFF", {}, GREY),
    "floats up to 1": (of(GREY // 2 / 255, "float32"), "TIFF", {}, GREY // 2),
    "floats up to 255": (of(GREY // 2, "float32"), "TIFF", {}, GREY // 2),
    "other floats": (of(GREY / 100 - 1, "float32"), "TIFF", {}, GREY),
    "floats with NaN": (of(np.where(GREY, GREY / 255, np.nan), "float32"), "TIFF", {}, GREY),
    "1 bit": (of(GREY > 99), "PNG", {}, (GREY > 99) * 255),
    "palette": (grey("P"), "GIF", {}, GREY),
    "palette with tRNS": (grey("P"), "PNG", {"transparency": 7}, ON_WHITE),
    "grey with tRNS": (grey(), "PNG", {"transparency": 7}, ON_WHITE),
    "RGB with tRNS": (grey("RGB"), "PNG", {"transparency": (7, 7, 7)}, ON_WHITE),
    "LA": (with_alpha("LA"), "PNG", {}, ON_WHITE),
    "RGBA": (with_alpha("RGBA"), "WEBP", {"lossless": True}, ON_WHITE),
    "CMYK": (grey("CMYK"), "TIFF", {}, GREY),
    "RGB, turned": (grey("RGB"), "PNG", turned(), np.rot90(GREY, -1)),
}


def parsed(image):
    load_general_plugins()
    return np.asarray(MultiModalDataParser().parse_mm_data({"image": image})["image"].get(0))


def from_a_request(file):
    load_general_plugins()
    return parsed(ImageMediaIO().load_bytes(file.getvalue()))


def from_a_script(file):
    return parsed(Image.open(file))


@pytest.mark.parametrize("read", [from_a_request, from_a_script])
@pytest.mark.parametrize("name", FILES)
def test_an_image_is_seen_as_its_8_bit_form(name, read):
    image, kind, options, shown = FILES[name]
    image.save(file := io.BytesIO(), kind, **options)
    assert read(file).tolist() == np.dstack([shown] * 3).tolist()


def test_so_is_an_array_of_16_bits():
    for image in (deep := np.dstack([DEEP] * 3), [deep]):
        assert parsed(image).tolist() == np.dstack([GREY] * 3).tolist()
