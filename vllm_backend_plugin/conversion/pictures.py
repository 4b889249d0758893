"""Draws the pictures that calibrate an image encoder, so that none need be shipped or fetched."""

import random
import textwrap

from PIL import Image, ImageDraw, ImageFilter, ImageFont

_SIDE = 768


def scene(seed: int) -> Image.Image:
    """Draws overlapping shapes with power-law sizes, which have a photograph's statistics."""
    choose = random.Random(seed)
    image = Image.linear_gradient("L").resize((_SIDE, _SIDE)).convert("RGB")
    draw = ImageDraw.Draw(image)
    palette = [[choose.randrange(256) for _ in "rgb"] for _ in range(8)]
    for size in sorted((3 / choose.uniform(1e-4, 1) ** 0.55 for _ in range(6000)), reverse=True):
        # The small ones keep to the lower part, which leaves something like a sky.
        x, y = choose.uniform(0, _SIDE), choose.uniform(0 if size > 40 else _SIDE / 3, _SIDE)
        corners = [(x + choose.gauss(0, size), y + choose.gauss(0, size)) for _ in range(3)]
        light = choose.uniform(0.4, 1)
        colour = tuple(int(light * each) for each in choose.choice(palette))
        if choose.random() < 0.5:
            draw.polygon(corners, colour)
        else:
            draw.circle((x, y), size, colour)
    return image.filter(ImageFilter.GaussianBlur(choose.uniform(0.5, 2)))


def page(seed: int, text: str) -> Image.Image:
    """Draws a document, with a bar chart under its text."""
    choose = random.Random(seed)
    draw = ImageDraw.Draw(image := Image.new("RGB", (_SIDE, _SIDE), "white"))
    lines = textwrap.wrap(text, 64)[:18]
    draw.multiline_text((40, 30), "\n".join(lines), "black", ImageFont.load_default(20))
    for left in range(60, _SIDE - 100, 80):
        colour = tuple(choose.randrange(256) for _ in "rgb")
        draw.rectangle((left, choose.randrange(500, 700), left + 50, 730), colour, "black")
    return image
