"""How vLLM starts and stops its processes, and the queues between them."""

import multiprocessing
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.plugins import load_general_plugins
from vllm.v1 import utils


@pytest.fixture(autouse=True)
def patched():
    load_general_plugins()


WITH_ITS_OWN_GROUP = """
import torch.distributed as dist
from vllm import envs
from vllm.plugins import load_general_plugins
from vllm.utils.system_utils import get_mp_context

load_general_plugins()
before = get_mp_context().get_start_method()
envs.enable_envs_cache()  # as an engine in this process does
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(before, get_mp_context().get_start_method())
dist.destroy_process_group()
"""


def test_a_process_with_live_groups_is_not_forked(monkeypatch):
    monkeypatch.delenv("VLLM_WORKER_MULTIPROC_METHOD", raising=False)
    printed = subprocess.check_output([sys.executable, "-c", WITH_ITS_OWN_GROUP], text=True)
    assert printed.splitlines()[-1] == "fork spawn"


def tidy_up_slowly(ready):
    def tidy_up(*_):
        time.sleep(0.5)
        sys.exit(0)

    signal.signal(signal.SIGTERM, tidy_up)
    ready.set()
    time.sleep(60)


def test_a_process_that_is_stopped_at_once_may_tidy_up():
    """A server that is to wait for no request gives its engines a timeout of 0."""
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=tidy_up_slowly, args=[ready := fork.Event()])
    process.start()
    assert ready.wait(60)
    utils.shutdown([process], timeout=0)
    process.join()
    assert process.exitcode == 0


def open_queue(local):
    """Returns the writer, and one reader that is on its host or else reaches it by TCP."""
    writer = MessageQueue(1, int(local), max_chunk_bytes=1024, connect_ip="127.0.0.1")
    reader = MessageQueue.create_from_handle(writer.export_handle(), rank=0)
    with ThreadPoolExecutor(2) as ends:
        list(ends.map(MessageQueue.wait_until_ready, [writer, reader]))
    writer.enqueue("hello")
    assert reader.dequeue(timeout=60) == "hello"
    return writer, reader


def test_an_open_queue_has_no_file_to_leave():
    writer, _ = open_queue(local=True)
    assert not Path("/dev/shm", writer.buffer.shared_memory.name).exists()


def test_a_wait_for_another_host_ends_at_shutdown():
    _writer, reader = open_queue(local=False)
    reader.shutdown()
    with pytest.raises(RuntimeError):
        reader.dequeue(timeout=2)
