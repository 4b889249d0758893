"""A fault in one request's output, and the padded rows that used to cause one."""

import asyncio
from pathlib import Path

import pytest
from vllm import SamplingParams
from vllm.exceptions import GenerationError
from vllm.v1.engine.output_processor import RequestOutputCollector

from support.engines import engine, generate

PADDED = Path(__file__).parents[2] / "fixtures/gguf/gemma3-Q4_0.gguf"
LAST_ROW, CURSED = 402, 77  # It has 400 tokens.


@pytest.fixture(scope="module")
def llm():
    with engine(PADDED) as llm:
        yield llm


@pytest.fixture
def cursed(llm, monkeypatch):
    """Gives the engine a tokenizer that fails on one token's text."""
    tokenizer = llm.llm_engine.output_processor.tokenizer
    decode = tokenizer.decode

    def failing(tokens, *args, **kwargs):
        if tokens == [CURSED]:
            raise KeyError("cursed")
        return decode(tokens, *args, **kwargs)

    monkeypatch.setattr(tokenizer, "decode", failing)
    return SamplingParams(allowed_token_ids=[CURSED], logprobs=0, max_tokens=50)


def test_a_padded_row_has_no_text(llm):
    options = {"allowed_token_ids": [LAST_ROW], "logprobs": 0, "prompt_logprobs": 0}
    (result,) = generate(llm, [[1, LAST_ROW]], max_tokens=2, **options)
    (output,) = result.outputs
    assert (output.text, output.token_ids) == ("", [LAST_ROW] * 2)
    scored = [result.prompt_logprobs[1], *output.logprobs]
    assert [each[LAST_ROW].decoded_token for each in scored] == [""] * 3


@pytest.mark.parametrize("choices", [1, 2])
def test_llm_finishes_the_other_prompts(llm, cursed, choices):
    healthy = [SamplingParams(seed=s, logprobs=0, allowed_token_ids=[50, 51, 52]) for s in (1, 2)]
    cursed.n, prompt = choices, {"prompt_token_ids": [1, 5]}
    before, failed, after = llm.generate([prompt] * 3, [healthy[0], cursed, healthy[1]])
    assert [each.finish_reason for each in failed.outputs] == ["error"] * choices
    assert "KeyError('cursed')" in failed.outputs[0].stop_reason
    alone = [llm.generate(prompt, each)[0].outputs for each in healthy]
    assert [before.outputs, after.outputs] == alone
    assert not llm.llm_engine.engine_core.engine_core.scheduler.has_unfinished_requests()


def test_a_servers_request_gets_the_error_from_its_own_queue(llm, cursed):
    engine, queues = llm.llm_engine, []
    for params in (cursed, SamplingParams(max_tokens=1)):
        name = engine.add_request(str(len(queues)), {"prompt_token_ids": [1, 5]}, params)
        queues.append(RequestOutputCollector(params.output_kind, name))
        engine.output_processor.request_states[name].queue = queues[-1]  # as `AsyncLLM` gives one
    assert engine.step() == []
    with pytest.raises(GenerationError, match="cursed"):
        asyncio.run(queues[0].get())
    assert asyncio.run(queues[1].get()).finished
    assert not engine.has_unfinished_requests()
