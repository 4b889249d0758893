"""Each family with its makers' own config.json, in which only the sizes are made small.

The settings are as public repositories have copied them, less the keys that no model reads. No copy
of Mistral's own was found, so two image generators' text encoders stand in for those.
"""

import json
from pathlib import Path

import pytest

from support.engines import engine, largest_error, random_prompts, run_scored
from support.shrinking import save_random, shrunk

PUBLISHED = json.loads((Path(__file__).parents[2] / "fixtures/published_configs.json").read_text())
QUICK = "google/gemma-4-26B-A4B-it", "deepseek-ai/DeepSeek-V2-Lite-Chat", "Qwen/Qwen3.5-35B-A3B"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in PUBLISHED]
)
def test_it_runs_fused_and_answers_as_transformers_does(name, tmp_path):
    config = shrunk(PUBLISHED[name])
    oracle = save_random(tmp_path, config["architectures"][0], config)
    (tmp_path / "config.json").write_text(json.dumps(config))  # Saving it renames old keys.
    with engine(tmp_path, dtype="float32", max_model_len=256, language_model_only=True) as llm:
        assert all(llm.collective_rpc(lambda worker: bool(worker.model_runner._patches)))
        assert largest_error(run_scored(llm, random_prompts()), oracle) < 2e-3
