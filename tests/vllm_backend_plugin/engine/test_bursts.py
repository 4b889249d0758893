"""While nothing waits, the runner takes several plain steps for one call of the scheduler."""

import pytest
from vllm import SamplingParams

from support.checkpoints import save_tiny
from support.engines import engine, generate, random_prompts
from support.families import FAMILIES
from support.speculation import drafted_and_accepted
from vllm_backend_plugin.engine.speculation.budget import StepCosts

slow = pytest.mark.slow

VARIED = {"temperature": 2, "seed": 0, "ignore_eos": True}
"""So hot an answer repeats nothing, and has no drafts."""
REQUESTS = [
    VARIED | {"max_tokens": 100},
    VARIED | {"max_tokens": None},  # It runs to the end of the context.
    VARIED | {"max_tokens": 100, "stop_token_ids": list(range(60, 66))},
    VARIED | {"max_tokens": 100, "stop": list("abcd")},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "seed": 1, "max_tokens": 70, "n": 2},
    {"temperature": 0, "max_tokens": 70, "ignore_eos": True},
]


def take_seconds(monkeypatch, seconds):
    """A draft costs half a step, so that only long matches are verified."""
    costs = StepCosts([1, 8, 32], [seconds, 4 * seconds, 16 * seconds])
    monkeypatch.setattr(StepCosts, "measure", lambda *_: costs)


def tokens_by_step(llm, *requests):
    """Adds the requests, and returns how many tokens the first got in each call."""
    for index, options in enumerate(requests):
        prompt = {"prompt_token_ids": [5 + index]}
        llm.llm_engine.add_request(str(index), prompt, SamplingParams(**options))
    first, *_ = llm.llm_engine.engine_core.engine_core.scheduler.requests.values()
    counts = []
    while llm.llm_engine.has_unfinished_requests():
        before = first.num_output_tokens
        llm.llm_engine.step()
        counts.append(first.num_output_tokens - before)
    return [count for count in counts if count]


def answers(llm):
    params = [SamplingParams(**each) for each in REQUESTS]
    prompts = [{"prompt_token_ids": each} for each in random_prompts([1, 9, 31, 32, 5, 20])]
    results = [llm.generate(*pair, use_tqdm=False)[0] for pair in zip(prompts, params, strict=True)]
    results += llm.generate(prompts, params, use_tqdm=False)
    # Each answer's blocks and states, which bursts wrote, are those that a later turn starts from.
    turns = [[*each.prompt_token_ids, *each.outputs[0].token_ids][:127] for each in results[:2]]
    later = generate(llm, turns, temperature=0, max_tokens=1, logprobs=5)
    fields = "token_ids", "text", "logprobs", "finish_reason", "stop_reason"
    outputs = [output for each in results + later for output in each.outputs]
    return [[getattr(each, name) for name in fields] for each in outputs], later[
        1
    ].num_cached_tokens


USUAL = "Llama", "Qwen3.5", "Gemma3"


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in USUAL else slow) for name in FAMILIES]
)
def test_bursts_change_no_answer(family, tmp_path, monkeypatch):
    FAMILIES[family].save(tmp_path)
    with engine(tmp_path, max_model_len=128) as llm:
        expected = answers(llm)
    take_seconds(monkeypatch, 0.005)
    with engine(tmp_path, speculation=True, max_model_len=128) as llm:
        assert answers(llm) == expected
        assert max(tokens_by_step(llm, REQUESTS[0])) > 10


@slow
def test_two_ranks_take_the_same_steps(tmp_path, monkeypatch):
    FAMILIES["Qwen3.5"].save(tmp_path)
    options = {"max_model_len": 128, "tensor_parallel_size": 2}
    with engine(tmp_path, **options) as llm:
        expected = answers(llm)
    take_seconds(monkeypatch, 0.005)
    with engine(tmp_path, speculation=True, **options) as llm:
        assert answers(llm) == expected


def test_a_burst_is_short_and_yields_to_whatever_needs_the_scheduler(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama")
    take_seconds(monkeypatch, 0.02)
    plain = VARIED | {"max_tokens": 30}
    with engine(tmp_path, speculation=True, max_num_seqs=1) as llm:
        assert max(tokens_by_step(llm, plain)) == 4  # It adds three, which take under 80 ms.
        assert max(tokens_by_step(llm, plain, plain)) == 1  # The second is waiting.
        assert max(tokens_by_step(llm, plain | {"logprobs": 0})) == 1


def test_a_burst_ends_where_drafts_would_pay(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, "llama")
    model.model.norm.weight.data.zero_()  # All logits are equal, so it repeats the first token.
    model.save_pretrained(tmp_path)
    take_seconds(monkeypatch, 0.001)
    with engine(tmp_path, speculation=True, disable_log_stats=False) as llm:
        counts = tokens_by_step(llm, {"temperature": 0, "max_tokens": 30})
        assert 1 < counts[0] < 10
        assert drafted_and_accepted(llm)[1] > 10
