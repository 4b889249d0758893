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
from vllm_backend_ops.registry import select_backend
from vllm.model_executor.models import registry
assert type(vllm.platforms.current_platform).__name__ == "ChipPlatform"
registry._run_in_subprocess = lambda inspect: inspect()  # Each process would import vLLM again.
is_named, rows = os.environ["VBP_BACKEND"] == "cpu", []
select_backend()

def served(model, lengths=(2, 5, 9), enforce_eager=True, **options):
    options |= {"dtype": "float32", "max_num_seqs": 1, "enable_prefix_caching": False}
    scored = []
    with engine(model, enforce_eager=enforce_eager, max_model_len=128, **options) as llm:
        (worker,) = llm.collective_rpc(lambda worker: worker)
        rows.clear()
        for prompt in random_prompts(lengths):
            with ops.gated_activation.observed(lambda x, _: rows.append(len(x))):
                generate(llm, [prompt], max_tokens=6, ignore_eos=True)
            scored.append((worker.tokens, torch.cat(worker.logits).log_softmax(-1)))
            worker.logits.clear()
    return scored, "forward" in vars(worker.model) | vars(getattr(worker.model, "model", worker))

def saved(family):
    folder = Path(tempfile.mkdtemp(dir=int8.parent))
    return folder, FAMILIES[family].save(folder)

scored, is_fused = served(int8)
assert_as_stored(scored)
assert is_fused == is_named
with pytest.raises(ValueError, match="vllm-backend quantize"):
    served(int8.parent, quantization="smoothquant")

folder, oracle = saved("OpenELM")
scored, _ = served(folder, (7, 70), additional_config={"mlp_chunk_tokens": 5})
assert largest_error(scored, oracle) < 2e-3
assert max(rows) == 5
with pytest.raises(ValueError, match="link_timeout_seconds would do nothing"):
    served(folder, additional_config={"link_timeout_seconds": 5})
with pytest.raises(ValueError, match="needs --enforce-eager"):
    served(folder, enforce_eager=False)
if is_named:
    for family in "Qwen3-MoE", "Qwen3-Next", "Granite 4", "LFM2":
        folder, oracle = saved(family)
        scored, is_fused = served(folder, (7, 70))
        assert is_fused and largest_error(scored, oracle) < 2e-3, family
    scored, is_fused = served(int8.parent / "experts/int8")
    for (_, own), (_, expected) in zip(scored, torch.load(int8.parent / "experts/scores.pt")):
        assert is_fused and (own - expected).abs().amax(dim=1).median() < 1e-4
else:
    with pytest.raises(ValueError, match="mlp_chunk_tokens needs the fused decoder"):
        served(int8, additional_config={"mlp_chunk_tokens": 5})
"""


@pytest.mark.parametrize("backend", ["auto", "cpu"])
def test_on_another_platform(backend, int8, tmp_path):
    (tmp_path / "chip.py").write_text("def detect(): return 'support.chip_platform.ChipPlatform'")
    (info := tmp_path / "chip-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: chip\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nchip = chip:detect\n")
    if backend == "cpu":
        FAMILIES["Qwen3-MoE"].save(experts := int8.parent / "experts")
        model = quantize(experts, experts / "int8", calibration_tokens=512)
        torch.save(scores(model, random_prompts([2, 5, 9]), dtype="float32"), experts / "scores.pt")
    run(ON_ANOTHER_PLATFORM, int8, tmp_path, VBP_BACKEND=backend)


def test_another_platforms_own_options_are_left_to_it():
    assert Settings.among_others({"graph_mode": 1, "mlp_chunk_tokens": 5}).mlp_chunk_tokens == 5
    with pytest.raises(ValueError, match="mlp_chunk_tokens: Input should be greater than 0"):
        Settings.among_others({"graph_mode": 1, "mlp_chunk_tokens": 0})
