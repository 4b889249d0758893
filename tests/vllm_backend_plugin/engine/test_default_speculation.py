"""Prompt lookup is on with no flag, on hybrids too, and changes no token or log-probability."""

from pathlib import Path

import pytest
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs

from support.checkpoints import save_tiny
from support.engines import counted_ops, engine, generate, quantize, random_prompts
from support.families import FAMILIES
from support.gguf_models import fixture
from support.speculation import FEW, answers, drafted_and_accepted, metric

pytestmark = pytest.mark.usefixtures("drafts_are_free")
slow = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures"
OPTIONS = {"max_model_len": 128, "disable_log_stats": False}
HYBRIDS = "Qwen3.5", "Granite 4", "LFM2", "RecurrentGemma"
REPEATING = {"seed": 0, "allowed_token_ids": FEW[:2], "logprobs": 0, "detokenize": False}
REPEATING["frequency_penalty"] = 0.5  # Without it, some models only ever say one of the two.


def repeating_answers(llm, prompts, max_tokens=50):
    results = generate(llm, prompts, max_tokens=max_tokens, **REPEATING)
    return [(list(each.outputs[0].token_ids), each.outputs[0].logprobs) for each in results]


def assert_drafts_change_nothing(model, ask, **options):
    with engine(model, **OPTIONS | options) as llm:
        expected = ask(llm)
    with engine(model, speculation=True, **OPTIONS | options) as llm:
        assert ask(llm) == expected
        drafted, accepted = drafted_and_accepted(llm)
        assert drafted > accepted > 10


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_recurrent_state_rolls_back_through_preemption_and_the_prefix_cache(family, tmp_path):
    def ask(llm):
        layout = llm.llm_engine.vllm_config.cache_config.block_size
        crowded = repeating_answers(llm, random_prompts([30, 29, 31, 28, 27]), 95)
        assert metric(llm, "num_preemptions")
        # A second turn starts from a state that was cached while the first was being answered.
        ((first, _),) = repeating_answers(llm, [[5]], 120)
        (second,) = generate(llm, [[5, *first]], max_tokens=3, **REPEATING)
        assert second.num_cached_tokens or family == "RecurrentGemma"  # Its window has moved on.
        return layout, crowded, first, second.num_cached_tokens, second.outputs[0].logprobs

    FAMILIES[family].save(tmp_path)
    blocks = 18 if family == "RecurrentGemma" else 9  # It has more groups of layers.
    assert_drafts_change_nothing(tmp_path, ask, dtype="float32", num_gpu_blocks_override=blocks)


@pytest.mark.parametrize("prefix_caching", [True, pytest.param(False, marks=slow)])
def test_every_request_to_a_hybrid_gets_the_same_answer(prefix_caching, tmp_path):
    FAMILIES["Qwen3.5"].save(tmp_path)
    model = quantize(tmp_path, tmp_path / "int8", calibration_tokens=256)
    assert_drafts_change_nothing(model, answers, enable_prefix_caching=prefix_caching)


def test_a_hybrids_steps_with_drafts_are_replayed(tmp_path, backend):
    FAMILIES["Granite 4"].save(tmp_path)
    with engine(tmp_path, speculation=True, **OPTIONS) as llm:
        request = {"temperature": 0, "allowed_token_ids": FEW[:1], "max_tokens": 100}
        for _ in range(2):  # The second scan of accepted drafts is recorded when it recurs.
            generate(llm, [[5]], **request)
        with counted_ops(backend) as counts:
            generate(llm, [[5]], **request)
        assert drafted_and_accepted(llm)[1] > 200
    assert counts["selective_scan"] == counts["paged_attention"] == 0


def test_a_hybrid_starts_with_a_context_shorter_than_the_timed_steps(tmp_path):
    FAMILIES["LFM2"].save(tmp_path)
    with engine(tmp_path, speculation=True, max_num_seqs=1, max_model_len=16) as llm:
        ((tokens, _),) = repeating_answers(llm, [[5]])
    assert len(tokens) == 15


def test_streamed_input_gets_no_drafts(tmp_path):
    """Its request goes on after a stop, from whatever state and drafts were left then."""
    save_tiny(tmp_path, "llama")
    params = SamplingParams(allowed_token_ids=FEW[:1], max_tokens=40)
    with engine(tmp_path, speculation=True, **OPTIONS) as llm:
        core = llm.llm_engine.engine_core.engine_core
        for name in ("plain", "streamed"):
            llm.llm_engine.add_request(name, {"prompt_token_ids": FEW[:1] * 4}, params)
        plain, streamed = core.scheduler.requests.values()
        streamed.resumable = True
        for _ in range(4):
            llm.llm_engine.step()
        assert plain.num_output_tokens > streamed.num_output_tokens == 4


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, tmp_path):
    FAMILIES[family].save(tmp_path)
    assert_drafts_change_nothing(
        tmp_path, lambda llm: repeating_answers(llm, random_prompts([1, 9]))
    )


@slow
@pytest.mark.parametrize(
    "model",
    [
        *(FIXTURES / "repacked" / name for name in ("awq", "fp8-block", "gptq-asymmetric")),
        *(FIXTURES / "compressed-tensors" / name for name in ("w8a16", "w8a8-static")),
        FIXTURES / "format-4/tied-table",
        fixture("llama"),
        fixture("qwen3.5"),
    ],
    ids=lambda path: path.name,
)
def test_each_weight_format(model):
    def ask(llm):
        return repeating_answers(llm, [[5], [6, 7, 8]])

    assert_drafts_change_nothing(model, ask, skip_tokenizer_init=True, max_model_len=64)


@slow
@pytest.mark.parametrize("family", ["Qwen3.5", "RecurrentGemma"])
def test_a_hybrid_on_two_tensor_parallel_ranks(family, tmp_path):
    FAMILIES[family].save(tmp_path)
    assert_drafts_change_nothing(tmp_path, answers, tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("llama", {"pipeline_parallel_size": 2}, "split into pipeline stages"),
        ("llama", {"runner": "pooling"}, "generates no tokens"),
        ("llama", {"enable_trace_replay": True}, "--enable-trace-replay"),
        ("starcoder2", {}, "keeps vLLM's forward"),
    ],
)
def test_where_it_cannot_work_it_is_off_and_says_why(kind, options, reason, tmp_path, plugin_log):
    save_tiny(tmp_path, kind)
    assert EngineArgs(str(tmp_path), **options).create_engine_config().speculative_config is None
    (line,) = {each for each in plugin_log.messages if each.startswith("Speculation is off")}
    assert reason in line


def test_the_same_arguments_can_make_a_second_config(tmp_path):
    save_tiny(tmp_path, "llama")
    arguments = EngineArgs(str(tmp_path), enable_lora=True)
    first, second = arguments.create_engine_config(), arguments.create_engine_config()
    assert first.num_speculative_tokens == second.num_speculative_tokens == 15
