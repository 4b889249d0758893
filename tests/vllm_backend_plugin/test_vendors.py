"""Other people's backends and platforms, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from support.engines import quantize, random_prompts, scores
from support.families import FAMILIES
from vllm_backend_plugin.settings import Settings

ROOT = Path(__file__).parents[2]
PRELUDE = """
from vllm_backend_plugin.system.garbage import collect_rarely
collect_rarely()
import os, sys, tempfile
from pathlib import Path
from support.engines import *
from support.families import FAMILIES
from support.int8_formats import with_stored_int8
from support.rounding import assert_rounds_as
from vllm_backend_ops import ops
int8 = Path(sys.argv[1])
prompts = random_prompts([2, 5, 9])

def assert_as_stored(scored):
    assert_rounds_as(scored, oracle := with_stored_int8(int8), share=0.5)
    errors = [(own - oracle_logprobs(oracle, tokens)).abs().amax(dim=1) for tokens, own in scored]
    assert torch.cat(errors).median() < 1e-4
"""


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    FAMILIES["Llama"].save(folder)
    return quantize(folder, folder / "int8", calibration_tokens=512)


def run(program, int8, *paths, **variables):
    path = os.pathsep.join(map(str, [ROOT / "tests", *paths]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    command = [sys.executable, "-c", PRELUDE + program, int8]
    done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_example_package_conforms_and_serves(int8, tmp_path):
    uv, site = Path(sys.executable).with_name("uv"), tmp_path / "site"
    options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", site]
    subprocess.run([uv, "pip", "install", *options, ROOT / "examples/numba-backend"], check=True)
    program = f"""
import numba_backend
from vllm_backend_plugin import cli
assert cli.run(["conformance", "--json", "{tmp_path}/r.json", "--junit", "{tmp_path}/r.xml"]) == 0

calls, multiply = [], numba_backend._multiply
numba_backend._multiply = lambda *arguments: calls.append(multiply(*arguments))
with engine(int8, dtype="float32", enforce_eager=False) as llm:
    assert ops.rms_norm.kernel is numba_backend.rms_norm
    assert_as_stored(run_scored(llm, prompts))
    calls.clear()
    generate(llm, [[5]], max_tokens=4, ignore_eos=True)
assert len(calls) == 4 * (3 * 4 + 1), len(calls)  # no replayed step has passed it by
"""
    run(program, int8, site, VBP_BACKEND="auto")
    report = json.loads((tmp_path / "r.json").read_text())
    assert [each["op"] for each in report["ops"] if each["status"] == "pass"] == [
        "int8_linear",
        "rms_norm",
    ]
    suite = ElementTree.parse(tmp_path / "r.xml").getroot()
    assert len(suite.findall("*/skipped")) == int(suite.get("skipped")) == len(suite) - 2


def test_a_model_generates_through_tritons_interpreter(int8):
    program = """
with engine(int8, dtype="float32") as llm:
    assert "triton" in ops.int8_linear.kernel.__module__
    scored = run_scored(llm, prompts, new_tokens=2)
assert_as_stored(scored)
"""
    run(program, int8, VBP_BACKEND="triton", TRITON_INTERPRET="1")


ON_ANOTHER_PLATFORM = """
import pytest, vllm.platforms
assert type(vllm.platforms.current_platform).__name__ == "ChipPlatform"
options = {"dtype": "float32", "enforce_eager": True}

def is_fused(llm):
    (model,) = llm.apply_model(lambda model: model)
    return "forward" in vars(model) | vars(model.model)

with engine(int8, **options) as llm:
    assert_as_stored(run_scored(llm, prompts))
    assert is_fused(llm) == (os.environ["VBP_BACKEND"] == "cpu")
with pytest.raises(ValueError, match="vllm-backend quantize"):
    scores(int8.parent, quantization="smoothquant", **options)

oracle = FAMILIES["OpenELM"].save(folder := int8.parent / os.environ["VBP_BACKEND"])
rows = []
with engine(folder, additional_config={"mlp_chunk_tokens": 5}, **options) as llm:
    with ops.gated_activation.observed(lambda x, _: rows.append(len(x))):
        assert largest_error(run_scored(llm, random_prompts()), oracle) < 2e-3
assert max(rows) == 5
with pytest.raises(ValueError, match="link_timeout_seconds would do nothing"):
    scores(folder, additional_config={"link_timeout_seconds": 5}, **options)
if os.environ["VBP_BACKEND"] == "auto":
    with pytest.raises(ValueError, match="mlp_chunk_tokens needs the fused decoder"):
        scores(int8, additional_config={"mlp_chunk_tokens": 5}, **options)
else:
    with engine(int8.parent / "experts/int8", **options) as llm:
        assert is_fused(llm)
        on_our_platform = torch.load(int8.parent / "experts/scores.pt")
        for (_, own), (_, expected) in zip(run_scored(llm, prompts), on_our_platform, strict=True):
            assert torch.equal(own, expected)
with pytest.raises(ValueError, match="needs --enforce-eager"):
    scores(folder)
"""


@pytest.mark.parametrize("backend", ["auto", "cpu"])
def test_on_another_platform(backend, int8, tmp_path):
    (tmp_path / "chip.py").write_text("def detect(): return 'support.chip_platform.ChipPlatform'")
    (info := tmp_path / "chip-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: chip\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nchip = chip:detect\n")
    (int8.parent / backend).mkdir()
    if backend == "cpu":
        FAMILIES["Qwen3-MoE"].save(experts := int8.parent / "experts")
        model = quantize(experts, experts / "int8", calibration_tokens=512)
        torch.save(scores(model, random_prompts([2, 5, 9]), dtype="float32"), experts / "scores.pt")
    run(ON_ANOTHER_PLATFORM, int8, tmp_path, VBP_BACKEND=backend)


def test_another_platforms_own_options_are_left_to_it():
    assert Settings.among_others({"graph_mode": 1, "mlp_chunk_tokens": 5}).mlp_chunk_tokens == 5
    with pytest.raises(ValueError, match="mlp_chunk_tokens: Input should be greater than 0"):
        Settings.among_others({"graph_mode": 1, "mlp_chunk_tokens": 0})
