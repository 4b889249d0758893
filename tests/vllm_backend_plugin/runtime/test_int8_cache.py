"""The int8 KV cache, under every kind of attention."""

from functools import partial

import pytest
import torch

from support.checkpoints import save_tiny
from support.engines import (
    assert_decoding_is_replayed,
    assert_identical,
    assert_no_worse_than_plain_int8,
    engine,
    random_prompts,
    run_scored,
)
from support.families import FAMILIES

INT8 = {"kv_cache_dtype": "int8_per_token_head"}
SAVE = {name: each.save for name, each in FAMILIES.items()}
SAVE["ALiBi on vLLM's forward"] = partial(save_tiny, model_type="bloom", n_head=4)
SLOW = "GPT-OSS", "Mistral", "GPT-NeoX", "RecurrentGemma", "ALiBi on vLLM's forward"


@pytest.mark.parametrize(
    "family", ["Gemma2", "Hunyuan", *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)]
)
def test_it_is_close_and_does_not_depend_on_the_batch(family, tmp_path):
    oracle = SAVE[family](tmp_path)
    with engine(tmp_path, dtype="float32", max_model_len=200, **INT8) as llm:
        scored = run_scored(llm, random_prompts())
        if family in FAMILIES:
            assert_identical([run_scored(llm, [each])[0] for each in random_prompts()], scored)
    assert_no_worse_than_plain_int8(scored, oracle, torch.amax)


def test_it_holds_more_tokens_and_is_replayed(tmp_path, backend):
    save_tiny(tmp_path, "llama", head_dim=64)
    with engine(tmp_path, dtype="bfloat16") as llm:
        blocks = llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
    with engine(tmp_path, dtype="bfloat16", **INT8) as llm:
        assert llm.llm_engine.vllm_config.cache_config.num_gpu_blocks >= 1.85 * blocks
        assert_decoding_is_replayed(llm, backend)
