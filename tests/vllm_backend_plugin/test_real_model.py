"""SmolLM2-135M-Instruct against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.checkpoints import SMOLLM
from support.engines import engine, generate

QUESTIONS = ["What is gravity?", "Write a Python function that reverses a list.", "Name a river."]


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
