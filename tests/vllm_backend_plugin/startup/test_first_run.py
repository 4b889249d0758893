"""What a new user does first, in real processes with vLLM's default settings."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from server import launch, serve
from support.checkpoints import save_tiny

slow = pytest.mark.slow
PATIENCE = 600
SCRIPT = """
import json, torch
from vllm import LLM, SamplingParams

def answer(**options):
    llm = LLM({model!r}, quantization="smoothquant", kv_cache_memory_bytes=8 << 20, **options)
    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    return llm, list(llm.generate(["A prompt. " * 20], greedy)[0].outputs[0].token_ids)

first, tokens = answer()
torch.set_num_threads(2)
torch.ones(1 << 22).exp().sum()
second, again = answer(pipeline_parallel_size=2)
print("Answers:", json.dumps([tokens, again]))
"""
REFUSED_BY_THE_ENGINE = "LLM({model!r}, kv_cache_memory_bytes=1 << 50)"
KILLED_WHILE_AWAITED = """
import psutil, signal, threading
from vllm import LLM

llm = LLM({model!r}, kv_cache_memory_bytes=8 << 20)
(engine,) = (each for each in psutil.Process().children() if "EngineCore" in each.name())
engine.suspend()
threading.Timer(1, engine.kill).start()
signal.alarm(60)
llm.{call}
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny(folder, "llama")
    return str(folder)


@pytest.fixture(autouse=True)
def users_environment(tmp_path, monkeypatch):
    for name in (
        "VLLM_ENABLE_V1_MULTIPROCESSING",
        "VLLM_WORKER_MULTIPROC_METHOD",
        "OMP_NUM_THREADS",
        "VLLM_OMP_NUM_THREADS_SET_BY_VLLM",  # An earlier test's engine leaves it set.
        "GOMP_SPINCOUNT",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


def run_python(*arguments, **options):
    command = [sys.executable, *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, timeout=PATIENCE, **output, **options)


def assert_answered_twice(printed):
    answers = re.findall(r"Answers: (.*)", printed)
    assert len(answers) == 1, printed
    tokens, again = json.loads(answers[0])
    assert len(tokens) == 8
    assert again == tokens
    assert printed.count("Later starts will skip this") == 1


def assert_quiet(printed):
    """The random model is hard to quantize, which is worth its warning."""
    lines = [line for line in printed.splitlines() if "hard to quantize" not in line]
    assert [line for line in lines if re.search(r"WARNING|Warning|^W\d{4} |Traceback", line)] == []


def test_a_script_with_no_main_guard(model, tmp_path):
    (file := tmp_path / "script.py").write_text(
        (SCRIPT + REFUSED_BY_THE_ENGINE).format(model=model)
    )
    result = run_python(file)
    assert_answered_twice(result.stdout)
    assert_quiet(result.stdout)
    errors = [line for line in result.stdout.splitlines() if re.search("ERROR|^error:", line)]
    assert (result.returncode, len(errors)) == (1, 1)
    assert errors[0].endswith("Change the flag, or leave it out.")


@slow
def test_a_script_on_standard_input(model):
    result = run_python(input=SCRIPT.format(model=model))
    assert result.returncode == 0, result.stdout
    assert_answered_twice(result.stdout)


@slow
def test_a_jupyter_kernel(model, capfd):
    from jupyter_client.manager import run_kernel

    printed = []
    with run_kernel() as client:
        reply = client.execute_interactive(
            SCRIPT.format(model=model),
            timeout=PATIENCE,
            output_hook=lambda message: printed.append(message["content"].get("text", "")),
        )
    assert reply["content"]["status"] == "ok", reply["content"]
    assert_answered_twice("".join(printed))


TOO_LARGE = "--kv-cache-memory-bytes=1000G", r"are free\. Change the flag, or leave it out\."


@pytest.mark.parametrize(
    ("split", "flag", "ending"),
    [
        ("--tensor-parallel-size=1", "--block-size=8", r"--block-size 8\. Use a multiple of 16\."),
        ("--tensor-parallel-size=2", *TOO_LARGE),
        pytest.param("--pipeline-parallel-size=2", *TOO_LARGE, marks=slow),
        pytest.param("--data-parallel-size=2", *TOO_LARGE, marks=slow),
    ],
)
def test_the_server_refuses_in_one_last_line(split, flag, ending, model, tmp_path):
    with launch([model, split, flag], tmp_path / "log") as server:
        assert server.process.wait(PATIENCE) == 1
    printed = server.log.read_text()
    assert not re.search("Traceback|ERROR", printed)
    assert re.fullmatch(f"error: .*{ending}", printed.splitlines()[-1])
    if flag == "--block-size=8":
        assert_quiet(printed)


WITH_A_BUG = """
from vllm import LLM
from vllm_backend_plugin.{module} import {owner}

def bug(*_):
    return int("no number")

{owner}.{method} = bug
LLM({model!r}, kv_cache_memory_bytes=8 << 20)
"""


@pytest.mark.parametrize(
    ("module", "owner", "method"),
    [
        ("engine.worker", "HostWorker", "_take_cores"),
        pytest.param("engine.platform", "HostPlatform", "check_and_update_config", marks=slow),
    ],
)
def test_a_bug_keeps_its_traceback_and_is_the_last_line(module, owner, method, model):
    script = WITH_A_BUG.format(module=module, owner=owner, method=method, model=model)
    result = run_python("-c", script)
    assert result.returncode == 1
    assert "line 6, in bug" in result.stdout
    assert "ValueError: invalid literal for int()" in result.stdout.splitlines()[-1]


@pytest.mark.parametrize(("program", "turns"), [("vllm", 5000), ("another", 300000)])
def test_only_under_vllm_do_idle_threads_soon_sleep(program, turns, tmp_path):
    (file := tmp_path / program).write_text("import torch")
    printed = run_python(file, env=os.environ | {"OMP_DISPLAY_ENV": "verbose"}).stdout
    assert f"GOMP_SPINCOUNT = '{turns}'" in printed


def test_garbage_collection_is_rare_only_until_the_plugin_is_registered(tmp_path):
    (file := tmp_path / "vllm").write_text(
        "import gc; from vllm_backend_plugin.entry_points import register\n"
        "before = gc.get_threshold()[0]; register(); print(before, gc.get_threshold()[0])"
    )
    usual = run_python("-c", "import gc; print(gc.get_threshold()[0])").stdout.strip()
    assert run_python(file).stdout.splitlines()[-1] == f"100003 {usual}"


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(processes):
    deadline = time.monotonic() + 30
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert list(filter(is_running, processes)) == []


@pytest.mark.parametrize(
    "split",
    [
        pytest.param("--pipeline-parallel-size=1", marks=slow),
        "--pipeline-parallel-size=2",
        pytest.param("--data-parallel-size=2", marks=slow),
    ],
)
def test_killing_the_server_ends_its_engine(split, model, tmp_path):
    # vLLM has something to say of a model with no chat template, and of several API servers.
    flags = ["--chat-template={{ messages }}", "--api-server-count=1", "--kv-cache-memory-bytes=8M"]
    with serve([model, split, *flags], tmp_path / "log") as server:
        assert_quiet(server.log.read_text())
        processes = server.processes()
        assert any("EngineCore" in process.name() for process in processes)
        server.process.kill()
        assert_all_end(processes)


@pytest.mark.parametrize(
    "call", ["generate('A prompt.')", pytest.param("reset_prefix_cache()", marks=slow)]
)
def test_a_script_learns_that_its_engine_was_killed(call, model):
    result = run_python("-c", KILLED_WHILE_AWAITED.format(model=model, call=call))
    assert result.returncode == 1
    assert "EngineDeadError" in result.stdout


def test_ctrl_c_in_a_first_start(model, tmp_path):
    with launch([model, "--quantization", "smoothquant"], tmp_path / "log") as server:
        while "Calibrating" not in server.log.read_text() and server.process.poll() is None:
            time.sleep(0.02)
        processes = server.processes()
        os.killpg(server.process.pid, signal.SIGINT)
        assert_all_end(processes)
    printed = server.log.read_text()
    assert_quiet(printed)
    assert printed.endswith("Interrupted before the engine had started.\n")
    assert [path.name for path in (tmp_path / "cache/smoothquant").iterdir()] == [".digests"]
