"""In int8, a request's log-probabilities are the same bits however it came to be computed."""

import pytest
import torch

from support.checkpoints import save_tiny
from support.engines import (
    assert_decoding_is_replayed,
    assert_identical,
    counted_ops,
    engine,
    generate,
    quantize,
    random_prompts,
    run_scored,
)
from support.hunyuan import EXPERTS, save_hunyuan

PROMPTS = random_prompts((1, 7, 70, 400))
SIZES = {"max_position_embeddings": 512}


@pytest.fixture(scope="module", params=["llama", "hunyuan"])
def case(request, tmp_path_factory):
    """The model, and each prompt's scores when it is alone, whole, and run eagerly."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "llama":
        save_tiny(folder, "llama", **SIZES)
    else:
        save_hunyuan(folder, **SIZES, **EXPERTS | {"moe_topk": 2})
    model = quantize(folder, folder / "int8")
    with engine(model, enforce_eager=True, max_num_batched_tokens=512) as llm:
        return model, [run_scored(llm, [prompt])[0] for prompt in PROMPTS]


def test_in_any_batch_in_any_chunks_on_any_threads_replayed_or_not(case, set_threads, backend):
    model, alone = case
    with engine(model, max_num_batched_tokens=37) as llm:
        for threads, order in ((1, 1), (2, -1), (7, 1)):
            set_threads(threads)
            assert_identical(run_scored(llm, PROMPTS[::order])[::order], alone)

        tokens, logprobs = alone[-1]
        (cached,) = generate(llm, [tokens[:-1]], max_tokens=1, logprobs=-1, detokenize=False)
        assert cached.num_cached_tokens == 384
        scores = cached.outputs[0].logprobs[0]
        assert torch.equal(torch.tensor([scores[t].logprob for t in sorted(scores)]), logprobs[-1])

        assert_decoding_is_replayed(llm, backend)


def test_enforce_eager_turns_graphs_off(case, backend):
    with engine(case[0], enforce_eager=True) as llm, counted_ops(backend) as counts:
        generate(llm, [[5, 6]], max_tokens=10, ignore_eos=True)
    assert counts["embedding"] == 10


@pytest.mark.slow
def test_on_four_tensor_parallel_ranks(tmp_path):
    save_tiny(tmp_path, "llama", **SIZES)
    model = quantize(tmp_path, tmp_path / "int8", ranks=4)
    with engine(model, tensor_parallel_size=4) as llm:
        assert_identical(run_scored(llm, PROMPTS), [run_scored(llm, [p])[0] for p in PROMPTS])
