"""Pipeline and tensor parallelism on real workers, against one worker."""

import os

import pytest

from support.engines import (
    assert_identical,
    engine,
    generate,
    largest_error,
    quantize,
    random_prompts,
    run_scored,
    scores,
    token_kl,
)
from support.families import FAMILIES
from support.hunyuan import EXPERTS, save_hunyuan
from vllm_backend_plugin.startup.splits import balanced_sizes

slow = pytest.mark.slow


def assert_workers_replay(llm):
    """Python runs a worker's linears for the prompt alone, however many tokens follow."""

    def count_linears(worker):
        from vllm_backend_ops import ops

        worker.counts = counts = [0]
        worker.observers = [
            op.observed(lambda *_, **__: counts.append(counts.pop() + 1))
            for op in (ops.linear, ops.int8_linear)
        ]
        for observer in worker.observers:
            observer.__enter__()

    def linears(tokens):
        generate(llm, [[5, 6]], max_tokens=tokens, ignore_eos=True)
        return llm.collective_rpc(lambda worker: worker.counts.append(0) or worker.counts.pop(0))

    llm.collective_rpc(count_linears)
    linears(2)  # It records the graphs.
    assert all(prompt := linears(1))
    assert linears(6) == prompt


def test_a_sharing_group_across_three_stages(tmp_path, monkeypatch):
    save_hunyuan(tmp_path, cla_share_factor=4, **EXPERTS)
    model = quantize(tmp_path, tmp_path / "int8")
    whole = scores(model)

    def caches(worker):
        layers = worker.vllm_config.compilation_config.static_forward_context.values()
        return len({layer.kv_cache.data_ptr() for layer in layers})

    def note_batches(worker):
        execute, worker.batches = worker.execute_model, []

        def noted(step):
            worker.batches += [len(step.num_scheduled_tokens)] if step.num_scheduled_tokens else []
            return execute(step)

        worker.execute_model = noted

    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1,2,3")
    with engine(model, pipeline_parallel_size=3) as llm:
        assert_identical(run_scored(llm, random_prompts()), whole)
        # Alone, a request comes round again before the pipeline has filled.
        assert_identical(run_scored(llm, random_prompts()[1:2]), whole[1:2])
        assert llm.collective_rpc(caches) == [1, 1, 2]
        assert_workers_replay(llm)

        llm.collective_rpc(note_batches)
        generate(llm, [[5]] * 6, max_tokens=8, ignore_eos=True)
        first, *_ = llm.collective_rpc(lambda worker: worker.batches)
        assert set(first[1:]) == {2}  # After their prompts, each stage has a third of them.


def test_tensor_parallel_stages_that_cut_a_pair(tmp_path, monkeypatch):
    oracle = save_hunyuan(tmp_path, attention_bias=True, **EXPERTS)
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "3,3")
    split = scores(tmp_path, dtype="float32", tensor_parallel_size=2, pipeline_parallel_size=2)
    assert largest_error(split, oracle) < 2e-3


@pytest.mark.parametrize(
    "name",
    ["Llama", *(pytest.param(n, marks=slow) for n in ("Qwen3", "Hunyuan", "RecurrentGemma"))],
)
def test_tensor_parallel_int8(name, tmp_path):
    """The MLP is 192 wide, so two ranks need a smaller rotation than one."""
    oracle = FAMILIES[name].save(tmp_path)
    whole = scores(quantize(tmp_path, tmp_path / "one"))
    with engine(quantize(tmp_path, tmp_path / "two", ranks=2), tensor_parallel_size=2) as llm:
        split = run_scored(llm, random_prompts())
        assert_workers_replay(llm)
        first, second = llm.collective_rpc(lambda _: os.sched_getaffinity(0))
    assert token_kl(split, oracle).mean() <= 1.5 * token_kl(whole, oracle).mean()
    assert first.isdisjoint(second) or len(os.sched_getaffinity(0)) == 1


@slow
def test_a_rank_that_fails_alone_ends_the_engine(tmp_path):
    def break_the_second(worker):
        if worker.rank:
            worker.model_runner.prepare_inputs = None

    FAMILIES["Llama"].save(tmp_path)
    with engine(tmp_path, tensor_parallel_size=2) as llm:
        llm.collective_rpc(break_the_second)
        with pytest.raises(RuntimeError, match=r"cancelled|Executor"):
            generate(llm, [[5, 6]], max_tokens=2)


@slow
def test_a_rotation_that_the_ranks_cannot_split_names_its_layer(tmp_path):
    FAMILIES["Llama"].save(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.down_proj\.rotation_block is 64"):
        scores(quantize(tmp_path, tmp_path / "int8"), tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("layers", "head", "factor", "sizes"),
    [
        (24, 0, 1, [12, 12]),
        (3, 0.1, 1, [2, 1]),
        (32, 3.2, 1, [17, 15]),
        (28, 9.3, 1, [9, 9, 9, 1]),
        (3, 50, 1, [1, 1, 1]),
        (32, 4, 4, [16, 16]),
        (32, 8, 4, [20, 12]),
        (6, 0, 4, [2, 2, 2]),
        (7, 0, 4, [4, 3]),
    ],
)
def test_the_last_stage_has_fewer_layers_for_its_head(layers, head, factor, sizes):
    assert balanced_sizes(layers, head, factor, len(sizes)) == sizes
