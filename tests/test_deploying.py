"""The container's command lets a stream finish on SIGTERM, and each supervisor waits for that."""

import json
import re
from pathlib import Path

import pytest

from server import serve
from support.checkpoints import SMOLLM

DEPLOY = Path(__file__).parents[1] / "examples/deploy"
TOKENS = 400


def number_in(file, pattern):
    return int(re.search(pattern, (DEPLOY / file).read_text())[1])


def test_no_supervisor_kills_a_server_while_it_drains():
    draining = r"--shutdown-timeout=(\d+)"
    assert number_in("Containerfile", draining) < number_in("compose.yaml", r"grace_period: (\d+)s")
    assert number_in("vllm@.service", draining) < number_in("vllm@.service", r"StopSec=(\d+)")


@pytest.mark.slow
def test_a_stream_finishes(tmp_path):
    entry_point = re.search(r"ENTRYPOINT (.*)", (DEPLOY / "Containerfile").read_text())[1]
    flags = [each for each in json.loads(entry_point)[2:] if not each.startswith("--host")]
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with serve([*flags, SMOLLM], tmp_path / "log", environment) as server:
        request = {"prompt": "Once", "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
        with server.open(request | {"stream_options": {"include_usage": True}}) as stream:
            assert '"finish_reason":null' in stream.readline().decode()
            server.process.terminate()
            *_, usage, end = stream.read().decode().strip().split("\n\n")
        assert json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] == TOKENS
        assert end == "data: [DONE]"
        assert server.process.wait(timeout=60) == 0
