"""`vllm serve` on several processes and hosts, and how it ends when one of them fails."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from hosts import LINK, NoNamespacesError, on_two_hosts, two_hosts
from server import launch, serve
from soak import idle_share
from support.checkpoints import save_tiny
from support.engines import engine, generate, random_prompts
from support.hunyuan import CONFIG, EXPERTS, save_hunyuan
from support.listeners import listening_addresses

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


def process_of(server, name="Worker"):
    return [process for process in server.processes() if name in " ".join(process.cmdline())][-1]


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
    assert all(server.process.wait() != 0 for server in servers)  # so that they are started again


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
    assert all(f"silent for {LINK_TIMEOUT} s" in server.log.read_text() for server in servers)


@slow
def test_tensor_parallel_on_two_hosts_until_a_worker_dies(model, expected, tmp_path):
    with cluster(model, tmp_path, "--tensor-parallel-size=2") as (_, servers):
        assert ask(servers[0]) == pytest.approx(expected, abs=0.02)  # the cache is bfloat16
        time.sleep(LINK_TIMEOUT + 2)  # being idle is no fault
        assert ask(servers[0])
        with everything_ends(*servers):
            process_of(servers[1]).kill()


@slow
@pytest.mark.parametrize("kind", ["pipeline", "tensor"])
def test_a_local_worker_dies_during_a_request(kind, model, tmp_path):
    with serve([model, f"--{kind}-parallel-size=2"], tmp_path / "log", SERVER) as server:
        worker = process_of(server)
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


@pytest.fixture
def container():
    """A host whose name is not loopback, and which has no route out."""
    try:
        with two_hosts() as (host, _), host.entered():
            yield host
    except NoNamespacesError as cause:
        pytest.skip(str(cause))


@contextmanager
def serve_in(container, log, *arguments, **variables):
    wrapper = [*container.container, "env", *(f"{k}={v}" for k, v in variables.items())]
    flags = [*arguments, "--kv-cache-memory-bytes=64M"]
    with launch(flags, log, SERVER | {"HF_HUB_OFFLINE": "1"}, wrapper) as server:
        server.wait_until_ready()
        yield server


REPLICAS = ["--data-parallel-size=2", "--api-server-count=1"]
SEVERAL_API_SERVERS = ["--api-server-count=2"]


@pytest.mark.parametrize(
    ("flags", "victim"),
    [
        (REPLICAS, "EngineCore"),
        pytest.param([], "EngineCore", marks=slow),
        pytest.param(["--tensor-parallel-size=2"], "Worker", marks=slow),
        pytest.param(["--pipeline-parallel-size=2"], "EngineCore", marks=slow),
        pytest.param(SEVERAL_API_SERVERS, "EngineCore", marks=slow),
    ],
    ids=lambda each: "".join(each),
)
def test_one_host_listens_on_loopback_until_a_process_is_killed(
    flags, victim, container, model, tmp_path
):
    with (
        listening_addresses() as addresses,
        serve_in(container, tmp_path / "log", model, *flags) as server,
    ):
        assert ask(server)
        with everything_ends(server):
            process_of(server, victim).kill()
        assert list(server.tmpdir.iterdir()) == []
    assert addresses == {"127.0.0.1"}


@slow
def test_the_users_own_interface_is_obeyed(container, model, tmp_path):
    with (
        listening_addresses() as addresses,
        serve_in(container, tmp_path / "log", model, GLOO_SOCKET_IFNAME=LINK),
    ):
        pass
    assert addresses == {"127.0.0.1", container.address}


SCRIPT = """
import os, sys, vllm
vllm.LLM(sys.argv[1], quantization="smoothquant", kv_cache_memory_bytes=64 << 20).generate("a")
assert not os.environ.keys() & {"GLOO_SOCKET_IFNAME", "VLLM_HOST_IP"}
"""
REPLICA_SCRIPT = """
import multiprocessing, os, sys, vllm
def replica(rank):
    os.environ.update(VLLM_DP_SIZE="2", VLLM_DP_RANK=rank, VLLM_DP_RANK_LOCAL=rank)
    os.environ.update(VLLM_DP_MASTER_IP="127.0.0.1", VLLM_DP_MASTER_PORT="29600")
    vllm.LLM(sys.argv[1], kv_cache_memory_bytes=64 << 20).llm_engine.engine_core.shutdown()
fork = multiprocessing.get_context("fork")
replicas = [fork.Process(target=replica, args=[rank]) for rank in "01"]
for each in replicas: each.start()
for each in replicas: each.join()
sys.exit(any(each.exitcode for each in replicas))
"""


@slow
@pytest.mark.parametrize(
    ("command", "status"),
    [
        pytest.param(["python", "-c", SCRIPT], 0, id="a script that converts"),
        pytest.param(["python", "-c", REPLICA_SCRIPT], 0, id="scripts as replicas"),
        pytest.param(["vllm-backend", "doctor"], 0, id="doctor"),
        pytest.param(
            ["vllm", "serve", "--host=127.0.0.1", "--kv-cache-memory-bytes=900G", "--model"],
            1,
            id="a refused start",
        ),
    ],
)
def test_other_commands_listen_on_loopback_and_leave_nothing(command, status, container, model):
    program = Path(sys.executable).with_name(command[0])
    with TemporaryDirectory() as tmpdir, listening_addresses() as addresses:
        environment = os.environ | SERVER | {"TMPDIR": tmpdir, "HF_HUB_OFFLINE": "1"}
        environment.pop("TORCHINDUCTOR_CACHE_DIR", None)
        whole = [*container.container, program, *command[1:], model]
        assert subprocess.run(whole, env=environment, timeout=600).returncode == status
        assert list(Path(tmpdir).iterdir()) == []
    assert addresses == {"127.0.0.1"}


@slow
@pytest.mark.parametrize("flags", [["--tensor-parallel-size=2"], SEVERAL_API_SERVERS], ids="".join)
def test_sigterm_to_every_process_at_once_is_no_failure(flags, model, tmp_path):
    """Systemd stops a service in that way."""
    with serve([model, *flags], tmp_path / "log", SERVER) as server:
        assert ask(server)
        os.killpg(server.process.pid, signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
        assert list(server.tmpdir.iterdir()) == []


@slow
def test_a_rank_that_hangs_ends_the_server(model, tmp_path):
    environment = SERVER | {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "5"}
    with (
        serve([model, "--tensor-parallel-size=2"], tmp_path / "log", environment) as server,
        everything_ends(server),
    ):
        process_of(server).suspend()
        assert_request_fails(server)


@slow
def test_a_headless_replica_whose_engine_is_killed(container, model, tmp_path):
    replica = [model, *REPLICAS[:1], "--data-parallel-size-local=1", "--kv-cache-memory-bytes=64M"]
    headless = [*replica, "--headless", "--data-parallel-start-rank=1"]
    with (
        listening_addresses() as addresses,
        launch(headless, tmp_path / "headless", SERVER, container.container) as other,
        serve_in(container, tmp_path / "log", *replica, "--api-server-count=1") as server,
    ):
        assert ask(server)
        with everything_ends(other):
            process_of(other, "EngineCore").kill()
    assert addresses == {"127.0.0.1"}


@slow
def test_replicas_on_ports_of_their_own_end_with_an_engine(container, model, tmp_path):
    flags = [*REPLICAS[:1], "--data-parallel-size-local=2"]
    flags.append("--data-parallel-multi-port-external-lb")
    with serve_in(container, tmp_path / "log", model, *flags) as server, everything_ends(server):
        process_of(server, "EngineCore").kill()
