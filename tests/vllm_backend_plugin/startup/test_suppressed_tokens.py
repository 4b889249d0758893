"""A checkpoint's `suppress_tokens` are never sampled, on any path to a token."""

import json

import pytest
import torch
from vllm.engine.arg_utils import EngineArgs

from support.checkpoints import oracle_logprobs, save_tiny
from support.engines import counted_ops, engine, generate
from vllm_backend_errors import RefusalError
from vllm_backend_plugin.engine.speculation.budget import StepCosts
from vllm_backend_plugin.startup.arguments import checked_config

PROMPT = [5, 6, 7, 5, 6, 7, 5]


def test_they_are_never_sampled_and_the_sampler_is_still_recorded(tmp_path, backend, monkeypatch):
    model = save_tiny(tmp_path, "llama")
    suppressed = [token for token in range(model.config.vocab_size) if token % 8 != 5]
    settings = {"suppress_tokens": [*suppressed, 10**6]}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    tokens = list(PROMPT)
    for _ in range(24):
        scores = oracle_logprobs(model, [*tokens, 0])[-1]
        tokens.append(int(scores.index_fill(0, torch.tensor(suppressed), -torch.inf).argmax()))

    # Between tiny steps no draft would pay, so none would be made.
    monkeypatch.setattr(StepCosts, "measure", lambda *_: StepCosts([1, 10**6], [1, 1]))
    lookup = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    options = {"speculative_config": lookup | {"prompt_lookup_max": 3}, "disable_log_stats": False}
    with engine(tmp_path, dtype="float32", **options) as llm:

        def answers(**params):
            results = generate(llm, [PROMPT] * 2, max_tokens=24, ignore_eos=True, **params)
            return [list(each.outputs[0].token_ids) for each in results]

        # With log-probabilities, vLLM's sampler draws in the place of the graph's.
        assert answers(temperature=0) == [tokens[len(PROMPT) :]] * 2
        assert answers(temperature=0, logprobs=1) == [tokens[len(PROMPT) :]] * 2
        drawn = answers(temperature=2, seed=1)
        assert drawn == answers(temperature=2, seed=1, logprobs=1)
        assert {token % 8 for token in drawn[0]} == {5}
        metrics = {each.name: each for each in llm.get_metrics()}
        assert metrics["vllm:spec_decode_num_draft_tokens"].value > 0
        with counted_ops(backend) as counts:
            answers(temperature=0)
        assert counts["sample"] == 1  # It is the prompts' step.


def test_the_user_may_override_them(tmp_path):
    save_tiny(tmp_path, "llama")
    (tmp_path / "generation_config.json").write_text('{"suppress_tokens": [3]}')

    def masked(tokens):
        arguments = EngineArgs(
            str(tmp_path), override_generation_config={"suppress_tokens": tokens}
        )
        return checked_config(arguments).model_config.masked_token_ids

    assert (masked([]), masked([4])) == ([], [4])
    with pytest.raises(RefusalError, match=r"suppress_tokens .* are no list of token ids"):
        masked("<pad>")
