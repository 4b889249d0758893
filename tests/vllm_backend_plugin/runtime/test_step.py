"""The recorded step holds the head and the sampler of common requests, and changes no token."""

import random

import pytest
from vllm import SamplingParams

from support.engines import counted_ops, engine, quantize, random_prompts
from support.families import FAMILIES

PROMPTS = [{"prompt_token_ids": each} for each in random_prompts([1, 2, 9, 49, 70, 5])]
LENGTH = {"max_tokens": 24, "ignore_eos": True, "detokenize": False}


def settings(seed):
    choose = random.Random(seed).choice
    return {
        "temperature": choose([0, 0.3, 0.7, 1, 1.9]),
        "top_k": choose([0, 1, 20, 10_000]),
        "top_p": choose([1, 0.9, 0.2]),
        "min_p": choose([0, 0.05, 0.5]),
        "seed": choose([seed, -seed - 2, 2**62 + seed]),
    }


def tokens(llm, options):
    params = [SamplingParams(**LENGTH, **each) for each in options]
    results = llm.generate(PROMPTS[: len(params)], params, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


def samplings_in_python(llm, backend, **options):
    tokens(llm, [options])  # It records the graph.
    with counted_ops(backend) as counts:
        tokens(llm, [options])
    return counts["sample"]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    FAMILIES["Phi"].save(folder)  # Its head has a bias, and is centred in int8.
    with engine(quantize(folder, folder / "int8"), enable_prefix_caching=False) as llm:
        yield llm


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 9, "top_p": 0.9, "min_p": 0.1}])
def test_a_common_request_is_sampled_inside_the_graph(llm, backend, options):
    assert samplings_in_python(llm, backend, **options) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": 0},
        {"logprob_token_ids": [5]},
        {"presence_penalty": 1},
        {"logit_bias": {5: 1}},
        {"allowed_token_ids": [5, 6]},
        {"min_tokens": 3, "stop_token_ids": [0]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_any_other_is_sampled_by_vllm(llm, backend, options):
    assert samplings_in_python(llm, backend, temperature=0, **options) > 2


@pytest.mark.parametrize("seed", range(0, 48, 6))
def test_both_draw_the_same_tokens(llm, seed):
    common = [settings(seed + index) for index in range(len(PROMPTS))]
    expected = tokens(llm, [each | {"logprobs": 0} for each in common])
    assert tokens(llm, common) == expected
    assert tokens(llm, [common[0] | {"logprobs": 0}, *common[1:]]) == expected
    assert tokens(llm, common[:1]) == expected[:1]


def test_a_dummy_step_inherits_nothing_from_the_last_real_one(llm):
    """Health probes and idle data-parallel replicas run one."""
    tokens(llm, [{"temperature": 0}] * 3)
    assert llm.collective_rpc("probe_forward") == [None]


@pytest.mark.parametrize("family", ["Gemma2", "MiniCPM"])
def test_a_head_that_caps_or_scales_is_in_the_graph(family, tmp_path, backend):
    """The step is recorded once more, to hold the sampler, and then only replayed."""
    FAMILIES[family].save(tmp_path)
    with engine(tmp_path, dtype="float32") as llm:
        expected = tokens(llm, [settings(1) | {"logprobs": 0}])
        with counted_ops(backend) as counts:
            assert tokens(llm, [settings(1)]) == expected
    assert (counts["sample"], counts["embedding"]) == (1, 2)
