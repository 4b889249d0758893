"""Adds images and sounds, sound or damaged, to the generated requests."""

import base64
import io
import random

import numpy as np

from support.generated_requests import HUGE, NOT_FINITE, draw_request
from support.images import picture
from support.speech import RATE, SOUND, of_floats, saved

_SIZES = [(1, 1), (1, 3), (3, 1), (2, 4), (8, 8), (57, 57), (84, 140), (3, 900), (2000, 1)]
_FORMS = [
    *(("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "I;16")),
    *(("TIFF", mode) for mode in ("I", "F", "CMYK", "YCbCr")),
    *(("JPEG", "RGB"), ("GIF", "P"), ("WEBP", "RGBA"), ("BMP", "RGB")),
]
_SAMPLES = [0, 1, 100, 161, 400, 1000, RATE, 3 * RATE, 3 * RATE + 1]
_CODECS = [(), ("flac", "flac", 8000), ("mp3", "mp3", 44_100, "stereo"), ("ipod", "aac")]


def _at_times_damaged(draw, file):
    if draw.random() < 0.85 or not file:
        return file
    at = draw.randrange(min(len(file), draw.choice([40, len(file)])))
    return draw.choice([file[:at], file[:at] + b"\xff" + file[at + 1 :]])


def draw_image(draw):
    (kind, mode), file = draw.choice(_FORMS), io.BytesIO()
    image = picture(*draw.choice(_SIZES))
    (image.convert("I") if mode == "I;16" else image).convert(mode).save(file, kind)
    return _at_times_damaged(draw, file.getvalue())


def draw_sound(draw):
    samples = SOUND[draw.randrange(9 * RATE) :][: draw.choice(_SAMPLES)]
    if len(samples) < 400 or draw.random() < 0.3:
        file = of_floats(samples * np.float32(draw.choice([1, 1, 0, 2**15, 1e30, np.nan])))
    else:
        file = saved(samples, *draw.choice(_CODECS))
    return _at_times_damaged(draw, file)


def _part(kind, file):
    url = f"data:{kind}/any;base64,{base64.b64encode(file).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def draw_chat(seed, model, marks, hears):
    """`marks` are the model's special tokens, which a text may have with no image behind them."""
    draw, (route, body) = random.Random(-seed), draw_request(seed, model)
    if route == "completions":
        if draw.random() < 0.3:
            body["prompt"] = "a" + "".join(draw.choices(marks, k=draw.randint(1, 3)))
        return route, body
    kinds = {"image": draw_image} | ({"audio": draw_sound} if hears else {})
    chosen = draw.choices(list(kinds), k=draw.choice([1, 1, 1, 2, 3]))
    parts = [_part(kind, kinds[kind](draw)) for kind in chosen] * draw.choice([1, 1, 1, 2, 40])
    text = draw.choice(marks) if draw.random() < 0.2 else "Hi"
    parts.insert(draw.randint(0, len(parts)), {"type": "text", "text": text})
    return route, body | {"messages": [{"role": "user", "content": parts}]}


# For each option, values that are within its limits, and values that may be past them.
_SPEECH_OPTIONS = {
    "language": (["en", "ja"], ["", "xx", "<|en|>"]),
    "prompt": (["Bees.", "語" * 900, "word " * 5000], ["<|0.00|>", "<|endoftext|>", "\0"]),
    "response_format": (["json", "text", "verbose_json"], ["srt", "vtt", "diarized_json"]),
    "timestamp_granularities[]": (["segment"], ["word", ""]),
    "temperature": ([0, 0.5, 2], [-1, *NOT_FINITE]),
    "max_completion_tokens": ([1, 2], [0, -1, *HUGE[-2:]]),
    "seed": ([0, -1, 2**63 - 1], HUGE),
    "top_k": ([0, 1], [-2, *HUGE]),
    "repetition_penalty": ([0.5, 2], [0, *NOT_FINITE]),
    "use_beam_search": ([True], [2]),
    "n": ([1, 2], [0, -1, *HUGE]),
    "stream_include_usage": ([True], [2]),
    "to_language": (["en"], ["de"]),
    "vllm_xargs": (['{"a": 1}'], ['{"words_to_time": [99999]}', '{"words_to_time": 1}', "{"]),
}


def draw_transcription(seed):
    """Returns a route under /v1, the fields of a form, and a file."""
    draw = random.Random(seed)
    form = {"language": "en", "max_completion_tokens": 6, "stream": draw.random() < 0.3}
    form["response_format"] = draw.choice(["json", "verbose_json"])
    names = draw.sample(list(_SPEECH_OPTIONS), draw.randint(1, 3))
    form |= {name: draw.choice(_SPEECH_OPTIONS[name][0]) for name in names}
    if draw.random() < 0.4:
        form[names[0]] = draw.choice(_SPEECH_OPTIONS[names[0]][1])
    return f"audio/{draw.choice(['transcriptions', 'translations'])}", form, draw_sound(draw)
