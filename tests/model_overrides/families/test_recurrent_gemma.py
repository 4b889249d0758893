"""RecurrentGemma's state, through all that vLLM's scheduler does to a request."""

import pytest
import torch

from support.checkpoints import oracle_logprobs, update_config
from support.engines import (
    as_tensor,
    engine,
    generate,
    largest_error,
    random_prompts,
    run_scored,
    scores,
)
from support.families import FAMILIES


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent_gemma")
    return folder, FAMILIES["RecurrentGemma"].save(folder)


@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize("chunk", [1, 2, 37])
def test_prefill_in_chunks_of_any_size(tiny, chunk, prefix_caching):
    folder, oracle = tiny
    options = {"max_num_batched_tokens": chunk, "max_num_seqs": min(chunk, 4)}
    prompts = random_prompts([1, 2, 3, 70])
    scored = scores(
        folder, prompts, dtype="float32", enable_prefix_caching=prefix_caching, **options
    )
    assert largest_error(scored, oracle) < 2e-3


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_preemption_and_slots_that_others_have_left(tiny, prefix_caching):
    folder, oracle = tiny
    options = {"num_gpu_blocks_override": 14, "max_model_len": 128, "disable_log_stats": False}
    with engine(folder, dtype="float32", enable_prefix_caching=prefix_caching, **options) as llm:
        scored = run_scored(llm, random_prompts([30, 29, 31, 28, 27]), new_tokens=40)
        assert {m.name: m for m in llm.get_metrics()}["vllm:num_preemptions"].value > 0
        for token in range(5, 19):  # which goes round all the slots
            scored += run_scored(llm, [[token]], new_tokens=2)
    assert largest_error(scored, oracle) < 2e-3


def test_a_cached_prefix_brings_its_state(tiny):
    folder, oracle = tiny
    (prompt,) = random_prompts([100])
    with engine(folder, dtype="float32", enable_prefix_caching=True) as llm:
        generate(llm, [prompt], max_tokens=40, ignore_eos=True)
        for ending in ([5], [6, 7, 8] * 15):
            (result,) = generate(
                llm, [prompt + ending], max_tokens=3, logprobs=-1, detokenize=False, ignore_eos=True
            )
            assert result.num_cached_tokens == 96
            expected = oracle_logprobs(oracle, [*prompt, *ending, *result.outputs[0].token_ids])
            torch.testing.assert_close(
                as_tensor(result.outputs[0].logprobs), expected[-3:], atol=2e-3, rtol=0
            )


def test_against_transformers_in_float32_where_that_is_exact_enough(tmp_path):
    oracle = FAMILIES["RecurrentGemma"].save(tmp_path).float()
    for name, parameter in oracle.named_parameters():
        if name.endswith("recurrent_gate_weight"):
            parameter.data /= 8
    oracle.save_pretrained(tmp_path)
    assert largest_error(scores(tmp_path, dtype="float32"), oracle) < 2e-3


def test_a_width_that_the_blocks_do_not_divide(tmp_path):
    FAMILIES["RecurrentGemma"].save(tmp_path)
    update_config(tmp_path, lru_width=190)
    with (
        pytest.raises(ValueError, match="lru_width is 190, which the gates' 4 blocks"),
        engine(tmp_path),
    ):
        pass
