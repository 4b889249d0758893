"""Runs text through a float engine, and records how large each linear's inputs get."""

import json
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from vllm import LLM, SamplingParams

from vllm_backend_ops import ops

CALIBRATION_TEXT = files(__package__) / "calibration.jsonl"
LONGEST_SAMPLE = 512


def input_peaks(llm: LLM) -> dict[int, Tensor]:
    """max |x| for each input channel, by the address of the linear's weight."""
    peaks: dict[int, Tensor] = {}

    def observe(x: Tensor, weight: Tensor, *_: Any) -> None:
        seen = x.abs().amax(dim=0).float()
        peaks[weight.data_ptr()] = torch.maximum(seen, peaks.get(weight.data_ptr(), seen))

    def observe_experts(
        x: Tensor,
        ids: Tensor,
        _: Tensor,
        gate_up: Tensor,
        down: Tensor,
        activation: str,
        **rest: Any,
    ) -> None:
        # The op keeps the input of `down` to itself, so that is computed once more.
        biases = rest["gate_up_bias"]
        for expert in ids.unique().tolist():
            bias = None if biases is None else biases[expert]
            projected = ops.linear(x[(ids == expert).any(dim=1)], gate_up[expert], bias)
            observe(ops.gated_activation(projected, activation), down[expert])

    samples = _tokenize(llm.get_tokenizer(), llm.model_config.max_model_len - 1)
    # Prompt log-probabilities send every token through the head, not just the last.
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
    progress = tqdm(desc="Calibrating", total=sum(map(len, samples)), unit="token", smoothing=0)
    with progress, ops.linear.observed(observe), ops.experts.observed(observe_experts):
        for tokens in samples:
            llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
            progress.update(len(tokens))
    return peaks


def _tokenize(tokenizer: Any, longest: int) -> list[list[int]]:
    samples = []
    for line in CALIBRATION_TEXT.read_text(encoding="utf-8").splitlines():
        record = json.loads(line)
        if "text" in record:
            tokens = tokenizer.encode(record["text"])
        elif getattr(tokenizer, "chat_template", None):
            chat = tokenizer.apply_chat_template(record["messages"], tokenize=False)
            tokens = tokenizer.encode(chat, add_special_tokens=False)
        else:
            tokens = tokenizer.encode("\n\n".join(turn["content"] for turn in record["messages"]))
        samples += [tokens[start : start + longest] for start in range(0, len(tokens), longest)]
    return samples
