"""The samples that a conversion calibrates and measures on: text, pictures and speech."""

import json
from pathlib import Path
from typing import Any

import soundfile
from vllm import LLM
from vllm.config import ModelConfig
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_backend_models.families import transcribes
from vllm_backend_models.families.whisper.prompt import english_opening
from vllm_backend_models.towers import Tower
from vllm_backend_plugin.conversion import pictures
from vllm_backend_plugin.conversion.evaluation.scoring import MediaWindow, prompt_windows
from vllm_backend_plugin.conversion.evaluation.texts import Text
from vllm_backend_plugin.conversion.recipe import CALIBRATION_TEXT, Recipe

WINDOW = 512
SPEECH = Path(__file__).with_name("speech")
_HELD_OUT_TEXT = Path(__file__).with_name("held_out.jsonl")


def held_out_windows(model: ModelConfig) -> list[list[int]]:
    if transcribes(model.hf_config):
        return _speech(model, held_out=True)
    return prompt_windows(model, Text.read(_HELD_OUT_TEXT), WINDOW, WINDOW)


def calibration_windows(model: ModelConfig, recipe: Recipe, text: Text | None) -> list[list[int]]:
    if transcribes(model.hf_config):
        return _speech(model, held_out=False)
    windows: list[list[int]] = []
    for each in [text] if text else map(Text.read, recipe.built_in_texts):
        if (left := recipe.calibration_tokens - sum(map(len, windows))) > 0:
            windows += prompt_windows(model, each, WINDOW, left)
    return windows


def picture_windows(llm: LLM, tower: Tower, held_out: bool) -> list[list[int]]:
    (mark,) = llm.apply_model(lambda model: model.get_placeholder_str("image", 1))
    # Mistral's chat template writes the mark itself, so vLLM does not know it.
    tokens = (
        llm.get_tokenizer().encode(mark) if mark else [llm.model_config.hf_config.image_token_id]
    )
    first_record = (_HELD_OUT_TEXT if held_out else CALIBRATION_TEXT).read_bytes().splitlines()[0]
    drawn = [pictures.page(int(held_out), json.loads(first_record)["text"])]
    drawn += map(pictures.scene, [0] if held_out else [1, 2])
    if side := tower.picture_side:
        drawn = [each.resize((side, side)) for each in drawn]
    prompt = {"prompt_token_ids": tokens, "mm_processor_kwargs": dict(tower.one_tile)}
    return [MediaWindow(tokens, prompt | {"multi_modal_data": {"image": each}}) for each in drawn]


def _speech(model: ModelConfig, held_out: bool) -> list[list[int]]:
    """Returns a window for each built-in recording, with the transcript as the decoder's tokens."""
    tokenizer, opening = cached_tokenizer_from_config(model), english_opening(model.hf_config)
    windows: list[list[int]] = []
    for file in sorted(SPEECH.glob("held_out*.ogg" if held_out else "calibration*.ogg")):
        transcript = " ".join(file.with_suffix(".txt").read_text("utf-8").split())
        tokens = tokenizer.encode(f"{opening} {transcript}", add_special_tokens=False)
        sound: Any = {"audio": soundfile.read(file, dtype="float32")}
        prompt = {
            "encoder_prompt": {"prompt": "", "multi_modal_data": sound},
            "decoder_prompt": {"prompt_token_ids": tokens},
        }
        windows.append(MediaWindow(tokens, prompt))
    return windows
