"""The `suffix` method drafts from earlier answers, but only from those with the same salt."""

import pytest

from support.checkpoints import save_tiny
from support.engines import engine, generate
from support.speculation import answers, drafted_and_accepted

pytestmark = pytest.mark.usefixtures("drafts_are_free")

OPTIONS = {"max_model_len": 128, "disable_log_stats": False}
TOKENS = 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("llama"), "llama")
    return folder


def suffix_engine(model, ranks=1, **options):
    config = {"method": "suffix"} | {f"suffix_decoding_{k}": v for k, v in options.items()}
    return engine(model, speculative_config=config, tensor_parallel_size=ranks, **OPTIONS)


def accepted_in_answer(llm, seed, salt=None):
    """So hot an answer repeats nothing of its own, but one with the same seed repeats it whole."""
    before = drafted_and_accepted(llm)[1]
    prompt = {"prompt_token_ids": [5, 6, 7]} | ({"cache_salt": salt} if salt else {})
    generate(llm, [prompt], temperature=2, seed=seed, max_tokens=TOKENS, ignore_eos=True)
    return drafted_and_accepted(llm)[1] - before


def test_it_changes_no_answer(model):
    with engine(model, **OPTIONS) as llm:
        expected = answers(llm)
    with suffix_engine(model) as llm:
        assert answers(llm) == expected
        first = drafted_and_accepted(llm)[1]
        assert answers(llm) == expected
        assert drafted_and_accepted(llm)[1] > 2 * first


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_salts_are_kept_apart(model, ranks):
    with suffix_engine(model, ranks) as llm:
        assert [accepted_in_answer(llm, 0, salt) for salt in ("a", "b", None)] == [0, 0, 0]
        assert all(accepted_in_answer(llm, 0, salt) > TOKENS / 2 for salt in ("a", "b", None))


@pytest.mark.parametrize("limit", [{"corpus_tokens": 100}, {"max_cached_requests": 2}])
def test_the_oldest_answers_are_dropped(model, limit):
    with suffix_engine(model, **limit) as llm:
        for seed in range(3):
            accepted_in_answer(llm, seed)
        assert accepted_in_answer(llm, 2) > TOKENS / 2
        assert accepted_in_answer(llm, 0) == 0


def test_the_default_drafts_from_no_other_request(model):
    with engine(model, speculation=True, **OPTIONS) as llm:
        assert [accepted_in_answer(llm, 0) for _ in range(2)] == [0, 0]
