"""Lets vLLM's Whisper load quantized weights, and prompts it as it was trained."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_backend_models.families.whisper.prompt import ENGLISH, knows_only_english
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.weights.schemes.config import QuantizedConfig

WHISPER_PATCHES = PatchSet(
    "vLLM's Whisper drops every tensor of its head, clears the keys' bias only in float, and gives "
    "its layers other names than a checkpoint does."
)
PROMPT_PATCHES = PatchSet(
    "vLLM names a language and a task to models that never learnt those, and lets a client's "
    "prompt take the context that the transcript needs."
)
_WHISPER, _HEAD = "vllm.model_executor.models.whisper", "proj_out."
_LONGEST_TOKEN = 64  # characters


@WHISPER_PATCHES.wraps(f"{_WHISPER}.WhisperEncoderLayer.__init__")
@WHISPER_PATCHES.wraps(f"{_WHISPER}.WhisperDecoderLayer.__init__")
def _fix_prefix(original: Method, self: Any, *, vllm_config: Any, prefix: str = "") -> None:
    if prefix.startswith(".") and isinstance(vllm_config.quant_config, QuantizedConfig):
        prefix = f"model{prefix.removesuffix('.layers')}"
    original(self, vllm_config=vllm_config, prefix=prefix)


@WHISPER_PATCHES.wraps(f"{_WHISPER}.WhisperForConditionalGeneration.load_weights")
def _load_weights(original: Method, self: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
    head: list[tuple[str, Tensor]] = []
    keys: set[str] = set()

    def noted() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            module, _, part = name.rpartition(".")
            if name.startswith(_HEAD) and part != "weight":
                head.append((name, tensor))
            elif module.endswith(".k_proj"):
                keys.add(module)
            yield name, tensor

    loaded = original(self, noted())
    # A bias of the keys adds the same to all of a query's scores, so none is ever needed.
    zeros = torch.zeros(self.config.d_model, dtype=self.dtype)
    original(self, [(f"{module}.bias", zeros) for module in keys])
    return loaded | AutoWeightsLoader(self).load_weights(head)


@PROMPT_PATCHES.wraps(f"{_WHISPER}.WhisperForConditionalGeneration.get_generation_prompt")
def _prompt_as_trained(original: Method, stt_params: Any) -> Any:
    stt_params = replace(stt_params, request_prompt=_end_of_prompt(stt_params))
    if not knows_only_english(stt_params.model_config.hf_config):
        return original(stt_params)
    if stt_params.language != "en":
        raise ValueError("This model knows only English. Serve one whose name has no `.en`.")
    prompt = original(replace(stt_params, task_type="transcribe"))
    prompt["decoder_prompt"]["prompt"] = prompt["decoder_prompt"]["prompt"].replace(ENGLISH, "")
    return prompt


def _end_of_prompt(stt_params: Any) -> str:
    """Returns the end of a client's prompt: at most half the context, as Whisper was trained."""
    model, text = stt_params.model_config, stt_params.request_prompt.strip()
    tokenizer, most = cached_tokenizer_from_config(model), max(model.max_model_len // 2 - 1, 1)
    tail = f" {text[-most * _LONGEST_TOKEN :]}"
    tokens = tokenizer.encode(tail, add_special_tokens=False)
    return tail if len(tokens) <= most else tokenizer.decode(tokens[-most:])


@PROMPT_PATCHES.wraps(
    "vllm.entrypoints.speech_to_text.base.serving.SpeechToTextBaseServing._detect_language"
)
async def _detect_language(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    if knows_only_english(self.model_config.hf_config):
        return "en"
    return await original(self, *args, **kwargs)
