"""SmolLM2-Instruct against transformers."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.checkpoints import SMOLLM
from support.engines import engine, generate, quantize
from vllm_backend_ops import ops

QUESTIONS = ["What is gravity?", "Write a Python function that reverses a list.", "Name a river."]
# Made-up encyclopedia articles, written by a model for this test. No calibration has seen them.
HELD_OUT = Path(__file__).parents[2] / "support/held_out.txt"


@pytest.fixture(scope="module")
def answers():
    """Each question's tokens, the greedy answer's, and the log-probability of each of those."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    answers = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(
            **inputs, max_new_tokens=32, output_logits=True, return_dict_in_generate=True
        )
        prompt = inputs["input_ids"][0].tolist()
        logprobs = torch.cat(output.logits).log_softmax(dim=-1).amax(dim=-1)
        answers.append((prompt, output.sequences[0, len(prompt) :].tolist(), logprobs))
    return answers


@pytest.mark.shows("Float", family="Llama", real=True)
def test_float32_gives_the_same_greedy_text(answers):
    with engine(SMOLLM, dtype="float32") as llm:
        results = generate(llm, [a[0] for a in answers], temperature=0, max_tokens=32, logprobs=0)
    for result, (_, tokens, logprobs) in zip(results, answers, strict=True):
        output = result.outputs[0]
        assert list(output.token_ids) == tokens
        actual = [step[token].logprob for step, token in zip(output.logprobs, tokens, strict=True)]
        assert actual == pytest.approx(logprobs.tolist(), abs=2e-3)


def test_the_default_is_bfloat16_and_stays_close(answers):
    with engine(SMOLLM) as llm:
        assert llm.model_config.dtype == torch.bfloat16
        results = generate(llm, [a[0] + a[1] for a in answers], max_tokens=1, prompt_logprobs=0)
    for result, (prompt, tokens, logprobs) in zip(results, answers, strict=True):
        steps = result.prompt_logprobs[len(prompt) :]
        actual = [step[token].logprob for step, token in zip(steps, tokens, strict=True)]
        # Closer than bfloat16 could even hold these logits, which are between 16 and 32.
        assert actual == pytest.approx(logprobs.tolist(), abs=2**-4)


def round_in_groups_of_32(model):
    """Makes the model's linears round their weights and their inputs as Q8_0 does."""

    def rounded(rows):
        groups = rows.unflatten(-1, (-1, 32))
        steps = groups.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
        return ((groups / steps).round() * steps).flatten(-2)

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(rounded(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))


@pytest.mark.parametrize(
    ("name", "documented_kl"),
    [
        (SMOLLM, 0.0017),
        pytest.param(SMOLLM.replace("135M", "360M"), 0.0015, marks=pytest.mark.slow),
    ],
)
def test_int8_is_as_accurate_as_documented(name, documented_kl, tmp_path):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    tokens = AutoTokenizer.from_pretrained(folder).encode(HELD_OUT.read_text(encoding="utf-8"))
    windows, logits = [tokens[:512], tokens[512:]], []
    with (
        engine(quantize(folder, tmp_path / "int8"), max_num_batched_tokens=512) as llm,
        ops.token_logprobs.observed(lambda rows, _: logits.append(rows.clone())),
    ):
        for window in windows:
            generate(llm, [window], max_tokens=1, prompt_logprobs=0)

    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        exact = torch.cat([model(torch.tensor([window])).logits[0] for window in windows])
        round_in_groups_of_32(model)
        grouped = torch.cat([model(torch.tensor([window])).logits[0] for window in windows])
    exact = exact.log_softmax(dim=-1)
    ours, theirs = (
        (exact.exp() * (exact - each.log_softmax(dim=-1))).sum(dim=-1)
        for each in (torch.cat(logits), grouped)
    )
    # The figure depends on the text: the two in docs/quantization.md are up to 30% apart.
    assert ours.mean() < 1.3 * documented_kl
    # Groups of 32 on this same text take that out. What remains is the error of the sample.
    standard_error = ours.std() / len(ours) ** 0.5
    assert ours.mean() - 2 * standard_error < theirs.mean() / 2
    assert ours.max() < theirs.max()
