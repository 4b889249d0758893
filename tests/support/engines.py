"""Real vLLM engines, and what tests read from them."""

import random
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager

import torch
from vllm import LLM, SamplingParams

from support.checkpoints import VOCABULARY, oracle_logprobs, with_plain_int8
from vllm_backend_ops.op import OPS
from vllm_backend_plugin.conversion.convert import float_engine, write_checkpoint
from vllm_backend_plugin.conversion.recipe import Recipe
from vllm_backend_plugin.conversion.source import Source


@contextmanager
def engine(model, speculation=False, **options):
    """By default, prompts are prefilled in several chunks, beside other requests' decoding.

    There are no drafts unless a test asks for them, since timings decide how many there are.
    """
    if not (speculation or options.get("speculative_config")):
        options["additional_config"] = options.get("additional_config", {}) | {"speculation": False}
    defaults = {"max_num_batched_tokens": 48, "max_num_seqs": 8, "max_logprobs": -1}
    defaults["kv_cache_memory_bytes"] = 64 << 20  # vLLM takes its time over each block
    llm = LLM(str(model), **defaults | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def random_prompts(lengths=(1, 7, 70, 150)):
    generator = random.Random(0)
    return [generator.choices(range(3, VOCABULARY), k=length) for length in lengths]


def generate(llm, prompts, **params):
    requests = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
    return llm.generate(requests, SamplingParams(**params), use_tqdm=False)


def as_tensor(logprobs):
    return torch.tensor([[step[token].logprob for token in sorted(step)] for step in logprobs])


def run_scored(llm, prompts, new_tokens=6):
    """For each prompt, all its tokens, and the engine's distribution of each after the first."""
    scoring = {"logprobs": -1, "prompt_logprobs": -1, "detokenize": False, "ignore_eos": True}
    return [
        (
            [*result.prompt_token_ids, *result.outputs[0].token_ids],
            as_tensor([*result.prompt_logprobs[1:], *result.outputs[0].logprobs]),
        )
        for result in generate(llm, prompts, max_tokens=new_tokens, temperature=0, **scoring)
    ]


def scores(model, prompts=None, **options):
    with engine(model, **options) as llm:
        return run_scored(llm, prompts or random_prompts())


def assert_identical(scored, others):
    for (tokens, logprobs), (expected_tokens, expected) in zip(scored, others, strict=True):
        assert tokens == expected_tokens
        assert torch.equal(logprobs, expected)


def largest_error(scored, model):
    errors = [
        (own - oracle_logprobs(model, tokens)[-len(own) :]).abs().max() for tokens, own in scored
    ]
    return torch.stack(errors).max().item()


def token_kl(scored, model):
    expected = torch.cat([oracle_logprobs(model, tokens)[-len(own) :] for tokens, own in scored])
    actual = torch.cat([logprobs for _, logprobs in scored])
    # Their float32 sums miss 1 by about 1e-7, which would pass for a divergence of either sign.
    expected, actual = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(dim=-1)


def mean_kl(scored, model):
    return token_kl(scored, model).mean().item()


def assert_no_worse_than_plain_int8(scored, model, average=torch.mean):
    """Random weights amplify rounding each in their own way, so the bar is a simulation's."""
    plain = with_plain_int8(model)
    simulated = [(tokens, oracle_logprobs(plain, tokens)[-len(own) :]) for tokens, own in scored]
    ours, theirs = (average(token_kl(each, model)).item() for each in (scored, simulated))
    assert ours <= theirs, (ours, theirs)


@contextmanager
def counted_ops(backend):
    """Counts the calls of each op, all of which must be on the backend's own kernels.

    The experts op is also counted by its weights' format, as in "experts in int8". What an op
    calls in its turn is not counted.
    """

    def counted(name, kernel):
        def call(*args, **kwargs):
            if not running:
                counts[name] += 1
                if name == "stacked_experts":
                    counts.update(f"experts in {each}" for each in {args[3], args[5]})
            running.append(name)
            try:
                return kernel(*args, **kwargs)
            finally:
                running.pop()

        return call

    assert all(OPS[name].kernel is kernel for name, kernel in backend.kernels.items())
    counts, running = Counter(), []
    with ExitStack() as stack:
        for name, op in OPS.items():
            stack.enter_context(op.replaced(counted(name, op.kernel)))
        yield counts
    assert counts.keys() & OPS.keys() <= backend.kernels.keys()


def assert_decoding_is_replayed(llm, backend, lookups=1):
    """Python runs the layers and the sampler for the prompt alone."""
    generate(llm, [[5, 6]], max_tokens=2, ignore_eos=True)  # It records the graph.
    with counted_ops(backend) as counts:
        (result,) = generate(llm, [[5, 6]], max_tokens=5, ignore_eos=True)
    assert len(result.outputs[0].token_ids) == 5
    lookups += not backend.is_on_host  # There, the prompt's step looks up the row to sample too.
    assert (counts["embedding"], counts["sample"]) == (lookups, 1)


def one_step(llm, backend, prompt=(5, 6)):
    """The base functions that one short prompt goes through, and how often each op."""
    functions = []

    def trace(frame, event, _):
        if event == "call" and "_forward_base" in frame.f_code.co_name:
            functions.append(frame.f_code.co_name)

    with counted_ops(backend) as counts:
        sys.setprofile(trace)
        try:
            generate(llm, [list(prompt)], max_tokens=1)
        finally:
            sys.setprofile(None)
    return functions, counts


def quantize(source, folder, text=None, **recipe):
    """A SmoothQuant checkpoint, converted in this process and not measured, which is quicker."""
    folder.mkdir()
    with float_engine(Source(str(source)), folder) as llm:
        write_checkpoint(llm, folder, Recipe(**recipe), text)
    return folder
