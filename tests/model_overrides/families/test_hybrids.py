"""Recurrent state and latent caches, through all that vLLM's scheduler does to a request."""

import pytest
import torch

from support.checkpoints import oracle_logprobs
from support.engines import (
    as_tensor,
    assert_identical,
    engine,
    generate,
    largest_error,
    quantize,
    random_prompts,
    run_scored,
    scores,
)
from support.families import FAMILIES

slow = pytest.mark.slow
KINDS = "Qwen3.5", "Granite 4", "LFM2", "DeepSeek-V2/V3", pytest.param("Qwen3-Next", marks=slow)
LONG = {"max_position_embeddings": 1024}


@pytest.fixture(scope="module", params=KINDS)
def tiny(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    options = {"rope_parameters": None} if "DeepSeek" in request.param else {}
    return folder, FAMILIES[request.param].save(folder, **LONG, **options)


@pytest.mark.parametrize("prefix_caching", [pytest.param(False, marks=slow), True])
def test_preemption_and_slots_that_others_have_left(tiny, prefix_caching):
    folder, oracle = tiny
    options = {"num_gpu_blocks_override": 9, "max_model_len": 128, "disable_log_stats": False}
    with engine(folder, dtype="float32", enable_prefix_caching=prefix_caching, **options) as llm:
        scored = run_scored(llm, random_prompts([30, 29, 31, 28, 27]), new_tokens=95)
        preemptions = {m.name: m for m in llm.get_metrics()}["vllm:num_preemptions"].value
        for token in range(5, 14):  # which goes round all the slots
            scored += run_scored(llm, [[token]], new_tokens=2)
    assert preemptions > 0 or not prefix_caching
    assert largest_error(scored, oracle) < 2e-3


def test_a_cached_prefix_brings_its_state(tiny):
    folder, oracle = tiny
    (prompt,) = random_prompts([300])
    with engine(folder, dtype="float32", enable_prefix_caching=True) as llm:
        generate(llm, [prompt], max_tokens=40, ignore_eos=True)
        for ending in ([5], [6, 7, 8] * 15):
            (result,) = generate(
                llm, [prompt + ending], max_tokens=3, logprobs=-1, detokenize=False, ignore_eos=True
            )
            assert result.num_cached_tokens > 150
            expected = oracle_logprobs(oracle, [*prompt, *ending, *result.outputs[0].token_ids])
            torch.testing.assert_close(
                as_tensor(result.outputs[0].logprobs), expected[-3:], atol=2e-3, rtol=0
            )


@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=slow)])
def test_quantized_scores_do_not_depend_on_the_batch(tiny, bits, tmp_path, set_threads):
    model = quantize(tiny[0], tmp_path / "quantized", calibration_tokens=512, bits=bits)
    prompts = random_prompts([1, 2, 3, 70, 150])
    whole = {"max_num_batched_tokens": 256, "enable_prefix_caching": False}
    with engine(model, enforce_eager=True, **whole) as llm:
        alone = [run_scored(llm, [prompt])[0] for prompt in prompts]
    set_threads(3)
    assert_identical(scores(model, prompts, max_num_batched_tokens=7, max_num_seqs=4), alone)
