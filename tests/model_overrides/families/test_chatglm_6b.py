"""The first ChatGLM-6B, whose prompt sees itself in both directions."""

import pytest

from support.engines import (
    assert_no_worse_than_plain_int8,
    engine,
    generate,
    largest_error,
    one_step,
    quantize,
    random_prompts,
    run_scored,
    scores,
)
from support.plain import FirstChatGlm

shows = pytest.mark.shows
FAMILY = "ChatGLM-6B"
GMASK, START = 2, 0


def prompts(lengths=(0, 5, 70, 150)):
    return [[*(t for t in tokens if t != 258), GMASK, START] for tokens in random_prompts(lengths)]


@shows("Float", family=FAMILY)
def test_float32_through_preemptions(tmp_path, plugin_log, backend):
    oracle = FirstChatGlm.save(tmp_path)
    memory = {"num_gpu_blocks_override": 6, "max_model_len": 128, "disable_log_stats": False}
    with engine(tmp_path, dtype="float32", enable_prefix_caching=True, **memory) as llm:
        assert largest_error(run_scored(llm, prompts([0, 28, 58, 25]), 20), oracle) < 2e-3
        assert {m.name: m for m in llm.get_metrics()}["vllm:num_preemptions"].value > 0
        assert one_step(llm, backend, [GMASK, START])[0].count("decoder_layer_forward_base") == 3
        for wrong in ([5, 6], [258, GMASK, START], [GMASK, 5, GMASK, START]):
            with pytest.raises(Exception, match=r"must end in \[gMASK\] and <sop>"):
                generate(llm, [wrong])
    assert "chunked prefill and prefix caching are off" in plugin_log.text


@shows("Int8", family=FAMILY)
def test_int8(tmp_path):
    oracle = FirstChatGlm.save(tmp_path)
    model = quantize(tmp_path, tmp_path / "int8", calibration_tokens=2048)
    assert_no_worse_than_plain_int8(scores(model, prompts()), oracle)


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [
        pytest.param("pipeline_parallel_size", marks=shows("PP", family=FAMILY)),
        pytest.param("tensor_parallel_size", marks=shows("TP", family=FAMILY)),
    ],
)
def test_on_two_workers(split, tmp_path):
    oracle = FirstChatGlm.save(tmp_path)
    assert largest_error(scores(tmp_path, prompts(), dtype="float32", **{split: 2}), oracle) < 2e-3
