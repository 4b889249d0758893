"""Times an image's first token, or a transcript, over HTTP, in turns with transformers."""

import argparse
import base64
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import httpx2
import soundfile
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoModelForSpeechSeq2Seq, AutoProcessor

from server import NO_DRAFTS, TIMEOUT_SECONDS, Server, serve
from timing import in_turns, speed_up

QUESTION, BASELINE = {"type": "text", "text": "What is this?"}, "transformers, float32"
DEFAULT_MODELS = {"image": "HuggingFaceTB/SmolVLM-256M-Instruct", "audio": "openai/whisper-small"}
UNCACHED = ["--no-enable-prefix-caching", "--mm-processor-cache-gb=0"]


def served_token(server: Server, file: Path) -> str:
    url = f"data:image/{file.suffix[1:]};base64,{base64.b64encode(file.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, QUESTION]
    request = {"messages": [{"role": "user", "content": content}], "temperature": 0}
    answer = server.post("/v1/chat/completions", max_tokens=1, **request)
    return answer["choices"][0]["message"]["content"]


def served_transcript(server: Server, file: Path) -> str:
    answer = httpx2.post(
        f"{server.url}/v1/audio/transcriptions",
        files={"file": file.read_bytes()},
        data={"language": "en", "temperature": "0"},
        timeout=TIMEOUT_SECONDS,
        trust_env=False,
    )
    return answer.raise_for_status().json()["text"]


def own_token(model: Any, processor: Any, file: Path) -> str:
    content = [{"type": "image", "image": Image.open(file).convert("RGB")}, QUESTION]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    return processor.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1:])


def own_transcript(model: Any, processor: Any, file: Path) -> str:
    samples, rate = soundfile.read(file, dtype="float32")
    features = processor(samples, sampling_rate=rate, return_tensors="pt").input_features
    tokens = model.generate(features, language="en", task="transcribe")
    return processor.decode(tokens[0], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("kind", choices=list(DEFAULT_MODELS))
    add("file", type=Path, help="a picture, or up to 30 s of English in mono at 16 kHz")
    add("--model")
    add("--rounds", type=int, default=5)
    args = parser.parse_args()
    name, sees = args.model or DEFAULT_MODELS[args.kind], args.kind == "image"
    loader = AutoModelForImageTextToText if sees else AutoModelForSpeechSeq2Seq
    oracle = loader.from_pretrained(name, dtype=torch.float32), AutoProcessor.from_pretrained(name)
    own, served = (own_token, served_token) if sees else (own_transcript, served_transcript)
    runs: dict[str, Callable[[], str]] = {BASELINE: partial(own, *oracle, args.file)}
    answers: dict[str, str] = {}
    with TemporaryDirectory() as logs, ExitStack() as stack:
        for form, flags in {"float": [], "int8": ["--quantization=smoothquant"]}.items():
            server = stack.enter_context(
                serve([name, *UNCACHED, *NO_DRAFTS, *flags], Path(logs, form))
            )
            runs[f"Plugin, {form}"] = partial(served, server, args.file)

        def keep(engine: str) -> None:
            answers[engine] = runs[engine]().strip()

        seconds = in_turns({engine: partial(keep, engine) for engine in runs}, args.rounds)

    print("| Engine | Seconds | Against transformers | Same answer |\n" + "|---" * 4 + "|")
    for engine, each in seconds.items():
        same = "Yes" if answers[engine] == answers[BASELINE] else "No"
        print(f"| {engine} | {median(each):.2f} | {speed_up(each, seconds[BASELINE])} | {same} |")


if __name__ == "__main__":
    main()
