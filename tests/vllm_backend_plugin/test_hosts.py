"""`vllm serve` on several processes and hosts, and how it ends when one of them fails."""

import json
import os
import re
import signal
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from hosts import NoNamespacesError, on_two_hosts
from server import serve
from soak import idle_share
from support.checkpoints import save_tiny
from support.engines import engine, generate, random_prompts
from support.hunyuan import CONFIG, EXPERTS, save_hunyuan

slow = pytest.mark.slow
SERVER = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
LINK_TIMEOUT = 10
PATIENCE = 90  # far below the 300 s after which vLLM itself gives up on a step
PROMPT = random_prompts([200])[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hunyuan")
    save_hunyuan(folder, **EXPERTS)
    return str(folder)


@pytest.fixture(scope="module")
def expected(model):
    with engine(model) as llm:
        (result,) = generate(
            llm, [PROMPT], max_tokens=8, temperature=0, logprobs=0, ignore_eos=True
        )
    output = result.outputs[0]
    return [
        step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)
    ]


def ask(server, prompt=PROMPT, tokens=8):
    request = {"max_tokens": tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    return server.complete(prompt=prompt, **request)["choices"][0]["logprobs"]["token_logprobs"]


def worker_of(server):
    return [process for process in server.processes() if "Worker" in process.name()][-1]


@contextmanager
def everything_ends(*servers):
    processes, start = [p for server in servers for p in server.processes()], time.monotonic()

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    yield
    while (left := list(filter(alive, processes))) and time.monotonic() - start < PATIENCE:
        time.sleep(0.2)
    print(f"Everything ended after {time.monotonic() - start:.0f} s.")
    assert not left
    assert time.monotonic() - start < PATIENCE


def assert_request_fails(server):
    with pytest.raises(urllib.error.HTTPError) as failure:
        ask(server)
    assert failure.value.code >= 500


@contextmanager
def cluster(model, folder, *split):
    settings = json.dumps({"link_timeout_seconds": LINK_TIMEOUT})
    flags = [model, *split, "--additional-config", settings, "--kv-cache-memory-bytes=64M"]
    environment = SERVER | {"VLLM_PP_LAYER_PARTITION": "3,3"}
    try:
        with on_two_hosts(flags, folder, environment) as (hosts, servers), hosts[0].entered():
            yield hosts, servers
    except NoNamespacesError as cause:
        pytest.skip(str(cause))


def test_two_stages_on_two_hosts_until_the_link_is_cut(model, expected, tmp_path):
    with cluster(model, tmp_path, "--pipeline-parallel-size=2") as (hosts, servers):
        assert ask(servers[0]) == expected

        before = hosts[0].bytes_sent()
        ask(servers[0], PROMPT[::-1], tokens=1)
        sent = (hosts[0].bytes_sent() - before) / len(PROMPT)
        kv_width = CONFIG["num_key_value_heads"] * CONFIG["attention_head_dim"]
        assert 1 < sent / (4 * (CONFIG["hidden_size"] + 2 * kv_width)) < 1.1  # docs/parallelism.md

        with everything_ends(*servers):
            hosts[1].set_link("down")
            assert_request_fails(servers[0])
    assert all("has been silent for 10 s" in server.log.read_text() for server in servers)


@slow
def test_tensor_parallel_on_two_hosts_until_a_worker_dies(model, expected, tmp_path):
    with cluster(model, tmp_path, "--tensor-parallel-size=2") as (_, servers):
        assert ask(servers[0]) == pytest.approx(expected, abs=0.02)  # the cache is bfloat16
        time.sleep(LINK_TIMEOUT + 2)  # being idle is no fault
        assert ask(servers[0])
        with everything_ends(*servers):
            worker_of(servers[1]).kill()


@slow
@pytest.mark.parametrize("kind", ["pipeline", "tensor"])
def test_a_local_worker_dies_during_a_request(kind, model, tmp_path):
    with serve([model, f"--{kind}-parallel-size=2"], tmp_path / "log", SERVER) as server:
        worker = worker_of(server)
        worker.suspend()
        with everything_ends(server), ThreadPoolExecutor(1) as client:
            failed = client.submit(assert_request_fails, server)
            time.sleep(2)
            worker.kill()
            failed.result()


@slow
def test_ranks_sleep_while_idle_and_leave_nothing_when_killed(model, tmp_path):
    with serve([model, "--tensor-parallel-size=2"], tmp_path / "log", SERVER) as server:
        assert ask(server)
        assert idle_share(server, seconds=5) < 0.1
        mapped = {each.path for process in server.processes() for each in process.memory_maps()}
        with everything_ends(server):
            os.killpg(server.process.pid, signal.SIGKILL)
    shared = [path.removesuffix(" (deleted)") for path in mapped if path.startswith("/dev/shm/")]
    assert any("/vbp-" in path for path in shared)
    assert not [path for path in shared if Path(path).exists()]


@slow
@pytest.mark.parametrize("experts", [False, True])
def test_replicas_behind_one_port(experts, tmp_path):
    """vLLM steps the replicas of a model with experts together, and others apart."""
    if experts:
        save_hunyuan(tmp_path, **EXPERTS)
    else:
        save_tiny(tmp_path, "llama")
    arguments = [str(tmp_path), "--data-parallel-size=2", "--api-server-count=1"]
    with serve(arguments, tmp_path / "log", SERVER) as server, ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(lambda _: ask(server, tokens=40), range(16)))
        metrics = server.get("/metrics")
    assert answers == answers[:1] * 16
    served = re.findall(r'vllm:generation_tokens_total\{engine="\d".*\} (\S+)', metrics)
    assert [float(tokens) > 0 for tokens in served] == [True, True]
    first, second = re.findall(r"This worker runs on CPUs (.*)\.", server.log.read_text())
    assert set(json.loads(first)).isdisjoint(json.loads(second)) or psutil.cpu_count() == 1
