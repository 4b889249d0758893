"""Scheduling and sampling, through one engine with a small KV cache."""

import importlib
import json
import math
import sys
from collections import Counter

import pytest
import torch
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

from support.checkpoints import TINY, VOCABULARY, oracle_logprobs, save_tiny
from support.engines import as_tensor, engine, generate, largest_error, random_prompts, run_scored
from vllm_backend_plugin import patching
from vllm_backend_plugin.patching import PatchSet

PROMPT = [11, 22, 33]
LETTER_A = 67


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    oracle = save_tiny(folder, "llama")
    options = {"num_gpu_blocks_override": 20, "block_size": 16, "disable_log_stats": False}
    options["max_logprobs"] = 1000  # more than the vocabulary
    with engine(folder, dtype="float32", **options) as llm:
        yield llm, oracle


@pytest.fixture
def llm(served):
    return served[0]


@pytest.fixture
def oracle(served):
    return served[1]


def tokens_of(llm, prompt=PROMPT, **params):
    return list(generate(llm, [prompt], **params)[0].outputs[0].token_ids)


def test_preempted_requests_are_recomputed_rightly(llm, oracle):
    scored = run_scored(llm, random_prompts([60, 61, 62, 63]), new_tokens=60)
    assert largest_error(scored, oracle) < 2e-3
    (preemptions,) = (m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
    assert preemptions > 0


def test_a_cached_prefix_beside_other_requests(llm, oracle):
    shared, other = random_prompts([100, 90])
    generate(llm, [shared], max_tokens=1)
    prompts = [[7], other, shared[:70] + other[:30]]
    results = generate(llm, prompts, max_tokens=8, logprobs=-1, ignore_eos=True, detokenize=False)
    assert [result.num_cached_tokens for result in results] == [0, 0, 64]
    for prompt, result in zip(prompts, results, strict=True):
        expected = oracle_logprobs(oracle, [*prompt, *result.outputs[0].token_ids])[-8:]
        assert (as_tensor(result.outputs[0].logprobs) - expected).abs().max() < 2e-3


def test_the_longest_request(llm, oracle):
    prompts = random_prompts([TINY["max_position_embeddings"] - 1])
    assert largest_error(run_scored(llm, prompts, new_tokens=1), oracle) < 2e-3


def test_a_seeded_request_is_the_same_alone_and_in_a_batch(llm):
    options = {"max_tokens": 20, "top_p": 0.9, "ignore_eos": True}
    alone = tokens_of(llm, seed=5, **options)
    params = [SamplingParams(seed=seed, **options) for seed in (None, 5, 6, None)]
    results = llm.generate([{"prompt_token_ids": PROMPT}] * 4, params, use_tqdm=False)
    batched = [tuple(result.outputs[0].token_ids) for result in results]
    assert list(batched[1]) == alone
    assert len(set(batched)) == 4


@pytest.mark.parametrize("rule", ["top_k", "top_p", "min_p"])
def test_sampling_follows_the_filtered_distribution(llm, oracle, rule):
    draws, kept, temperature = 600, 5, 0.5
    ranked = (
        (oracle_logprobs(oracle, [*PROMPT, 0])[-1] / temperature)
        .softmax(dim=0)
        .sort(descending=True)
    )
    chances, tokens = ranked.values, ranked.indices[:kept].tolist()
    limit = {
        "top_k": kept,
        "top_p": float(chances[:kept].sum() - chances[kept - 1] / 2),
        "min_p": float(chances[kept - 1 : kept + 1].mean() / chances[0]),
    }[rule]
    params = {"n": draws, "seed": 0, "max_tokens": 1, "temperature": temperature, rule: limit}
    counts = Counter(each.token_ids[0] for each in generate(llm, [PROMPT], **params)[0].outputs)

    assert set(counts) == set(tokens)
    expected = chances[:kept] / chances[:kept].sum() * draws
    observed = torch.tensor([counts[token] for token in tokens])
    # Chi-squared with 4 degrees of freedom passes 18.5 once in a thousand.
    assert ((observed - expected) ** 2 / expected).sum() < 18.5


def test_logit_bias_allowed_tokens_and_ranks(llm, oracle):
    first, second, third = oracle_logprobs(oracle, [*PROMPT, 0])[-1].topk(3).indices.tolist()
    greedy = {"temperature": 0, "max_tokens": 1}
    assert tokens_of(llm, **greedy) == [first]
    assert tokens_of(llm, logit_bias={first: -100}, **greedy) == [second]
    (result,) = generate(llm, [PROMPT], allowed_token_ids=[third], logprobs=0, **greedy)
    assert result.outputs[0].logprobs[0][third].rank == 3


def test_min_tokens_holds_back_a_stop_token(llm):
    tokens = tokens_of(llm, temperature=0, logit_bias={9: 100}, stop_token_ids=[9], min_tokens=4)
    assert tokens.index(9) == 4 == len(tokens) - 1


def test_penalties_see_the_earlier_output(llm):
    options = {"temperature": 0, "max_tokens": 12, "allowed_token_ids": [40, 41, 42]}
    tokens = tokens_of(llm, frequency_penalty=2, **options)
    assert set(tokens) == {40, 41, 42}
    assert tokens != tokens_of(llm, **options)


def test_structured_and_plain_requests_together(llm):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    structured = SamplingParams(
        structured_outputs=StructuredOutputsParams(json=schema), max_tokens=200, seed=1
    )
    params = [structured, SamplingParams(max_tokens=5, ignore_eos=True)]
    results = llm.generate([{"prompt_token_ids": PROMPT}] * 2, params, use_tqdm=False)
    assert [type(item) for item in json.loads(results[0].outputs[0].text)] == [bool, bool]
    assert len(results[1].outputs[0].token_ids) == 5


def test_beam_search_finds_the_oracles_best(llm, oracle):
    beams = [(0.0, PROMPT)]
    for _ in range(4):
        extended = [
            (total + logprob, [*tokens, token])
            for total, tokens in beams
            for token, logprob in enumerate(oracle_logprobs(oracle, [*tokens, 0])[-1].tolist())
        ]
        beams = sorted(extended, reverse=True)[:3]
    params = BeamSearchParams(beam_width=3, max_tokens=4, ignore_eos=True)
    (result,) = llm.beam_search([{"prompt_token_ids": PROMPT}], params)
    assert [each.tokens for each in result.sequences] == [tokens for _, tokens in beams]


@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_each_penalty_follows_its_formula(llm, oracle, penalty):
    allowed = list(range(30, 36))
    options = {"temperature": 0, "max_tokens": 16, "allowed_token_ids": allowed, penalty: 1.7}
    tokens = tokens_of(llm, **options)
    steps = oracle(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    for index, logits in enumerate(steps):
        counts = torch.bincount(torch.tensor([0, *tokens[:index]]), minlength=len(logits))
        seen = (counts > 0).index_fill(0, torch.tensor(PROMPT), True)
        penalized = {
            "repetition_penalty": logits.where(~seen, torch.minimum(logits / 1.7, logits * 1.7)),
            "presence_penalty": logits - 1.7 * (counts > 0),
            "frequency_penalty": logits - 1.7 * counts,
        }[penalty]
        assert allowed[penalized[allowed].argmax()] == tokens[index]


def test_bad_words_and_chosen_logprobs(llm, oracle):
    letters = llm.get_tokenizer().convert_tokens_to_ids(["a", "b"])
    options = {"temperature": 0, "max_tokens": 1, "logit_bias": {letters[0]: 100, letters[1]: 50}}
    assert tokens_of(llm, bad_words=["a"], **options) == letters[1:]

    expected = oracle_logprobs(oracle, [*PROMPT, 0])
    (result,) = generate(llm, [PROMPT], max_tokens=1, logprob_token_ids=[7, 8])
    actual = [result.outputs[0].logprobs[0][token].logprob for token in (7, 8)]
    assert actual == pytest.approx(expected[-1, 7:9].tolist(), abs=2e-3)


@pytest.mark.parametrize(
    ("seed", "seeds"), [(2**63 - 1, [2**63 - 1, -(2**63), 1 - 2**63]), (-2, [-2, 0, 1])]
)
def test_each_choice_gets_a_seed_that_the_engine_can_hold(llm, seed, seeds):
    (result,) = generate(llm, [PROMPT], n=3, seed=seed)
    expected = [tokens_of(llm, seed=each) for each in seeds]
    assert [list(each.token_ids) for each in result.outputs] == expected


@pytest.mark.parametrize(
    "fault",
    [
        {"logprobs": VOCABULARY + 1},
        {"prompt_logprobs": VOCABULARY + 1},
        {"top_k": 2**70},
        {"seed": 2**63},
        {"seed": 1.5},
        {"max_tokens": 4.0},
        {"min_tokens": 2**40, "max_tokens": 2**40},
        {"logit_bias": {5: math.inf}},
        {"logit_bias": {5: math.nan}},
        {"stop": ["\ud800"]},
        {"bad_words": ["\ud800"]},
    ],
    ids=ascii,
)
def test_what_the_engine_cannot_hold_is_refused_by_name(llm, fault):
    with pytest.raises(VLLMValidationError, match=next(iter(fault))):
        tokens_of(llm, **fault)
    assert len(tokens_of(llm, max_tokens=2, ignore_eos=True)) == 2


def test_the_largest_values_are_obeyed(llm):
    (result,) = generate(llm, [PROMPT], max_tokens=1, logprobs=VOCABULARY)
    assert len(result.outputs[0].logprobs[0]) == VOCABULARY
    assert tokens_of(llm, seed=1, top_k=2**63) == tokens_of(llm, seed=1)
    (prompt,) = random_prompts([TINY["max_position_embeddings"] - 3])
    assert len(tokens_of(llm, prompt, max_tokens=2**40, ignore_eos=True)) == 3


@pytest.mark.parametrize(
    ("conflict", "possible", "names"),
    [
        ({"bad_words": ["a"]}, "", "bad_words"),
        ({"bad_words": ["aaa"], "temperature": 0}, "aa", "bad_words"),
        ({"structured_outputs": StructuredOutputsParams(regex="b")}, "", "structured_outputs"),
        ({"structured_outputs": StructuredOutputsParams(regex="ab")}, "a", "structured_outputs"),
        ({"stop_token_ids": [LETTER_A], "min_tokens": 1}, "", "min_tokens"),
        ({"logit_bias": {LETTER_A: -math.inf}, "top_p": 0.5, "min_p": 0.1}, "", "logit_bias"),
    ],
)
def test_a_request_with_no_token_left_fails_alone(llm, conflict, possible, names):
    scored = {"logprobs": 1, "prompt_logprobs": 1}
    stuck = SamplingParams(allowed_token_ids=[LETTER_A], **scored, **conflict)
    params = [stuck, SamplingParams(seed=1)]
    results = llm.generate([{"prompt_token_ids": PROMPT}] * 2, params, use_tqdm=False)
    failed, other = (each.outputs[0] for each in results)
    assert (failed.finish_reason, failed.text) == ("error", possible)
    assert f"ruled out by allowed_token_ids and {names}." in failed.stop_reason
    assert list(other.token_ids) == tokens_of(llm, seed=1)


@pytest.mark.parametrize(
    "option", [{"temperature": 0.5}, {"structured_outputs": StructuredOutputsParams(regex="a+")}]
)
def test_beam_search_refuses_what_it_cannot_obey(llm, option):
    params = BeamSearchParams(beam_width=2, max_tokens=2, **option)
    with pytest.raises(VLLMValidationError, match=f"cannot obey {next(iter(option))}"):
        llm.beam_search([{"prompt_token_ids": PROMPT}], params)


def test_sleep_only_pauses(llm):
    expected = tokens_of(llm, seed=1)
    for refused in (llm.sleep, lambda: llm.sleep(level=2), llm.release_kv_cache_memory):
        with pytest.raises(VLLMValidationError, match="Sleep at level 0"):
            refused()
        assert not llm.llm_engine.is_sleeping()
    llm.sleep(level=0)
    assert llm.llm_engine.is_sleeping()
    llm.wake_up()
    assert tokens_of(llm, seed=1) == expected


def test_a_lazy_patch_waits_for_its_module(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("class Late:\n    def add(self, a, b=2): return a + b")
    monkeypatch.syspath_prepend(tmp_path)
    patch_set = PatchSet("It is a test.", None)

    @patch_set.wraps("late.Late.add")
    def doubled(original, self, a, **options):
        return 2 * original(self, a, **options)

    patch_set.apply()
    assert "late" not in sys.modules
    late = importlib.import_module("late").Late()
    assert late.add(1) == 6
    patch_set.apply()
    assert late.add(1, b=3) == 8
    patching.undo(*patch_set.patches)
    assert late.add(1) == 3
    patching.DECLARED.remove(patch_set)


def test_one_requests_nan_reaches_no_other(tmp_path):
    oracle, poison = save_tiny(tmp_path, "llama"), 258
    oracle.model.embed_tokens.weight.data[poison] = torch.nan
    oracle.save_pretrained(tmp_path)
    healthy = [[token for token in each if token != poison] for each in random_prompts([5, 40, 70])]
    params = [SamplingParams(max_tokens=9, seed=1, top_p=0.8, top_k=9, min_p=0.1, logprobs=1)] * 4
    with engine(tmp_path, num_gpu_blocks_override=9, enable_prefix_caching=False) as llm:

        def outputs(prompts):
            requests = [{"prompt_token_ids": each} for each in prompts]
            results = llm.generate(requests, params[: len(prompts)], use_tqdm=False)
            return [(r.outputs[0].token_ids, r.outputs[0].cumulative_logprob) for r in results]

        alone = outputs(healthy)
        assert outputs([[poison] * 60, *healthy])[1:] == alone
        assert outputs(healthy) == alone  # in blocks that it has left full of NaN
