"""Keeps the processes of one host off the network, since nothing authenticates their peers."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ParallelConfig

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
_LOOPBACK_NAMES = "127.0.0.1", "localhost", "::1"


@contextmanager
def loopback_unless_hosts_differ(parallel: "ParallelConfig") -> Iterator[None]:
    """Points gloo and vLLM at loopback, for the sockets and processes that start in the block.

    The user's own variables are obeyed. Ours are taken back, since a script may go on to use the
    network itself.
    """
    unset = [name for name in _LOOPBACK if not os.environ.get(name)]
    ours = {} if _spans_hosts(parallel) else {name: _LOOPBACK[name] for name in unset}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            os.environ.pop(name, None)


def _spans_hosts(parallel: "ParallelConfig") -> bool:
    if parallel.distributed_executor_backend == "external_launcher":  # such as torchrun
        return os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE")
    other_replicas = parallel.data_parallel_size_local < parallel.data_parallel_size
    return parallel.nnodes > 1 or (
        other_replicas and not is_loopback(parallel.data_parallel_master_ip)
    )


def is_loopback(host: str) -> bool:
    """Compares names without resolving them, since a host's own may be loopback only to itself."""
    return host in _LOOPBACK_NAMES


def gloo_is_on_loopback() -> bool:
    return os.environ.get("GLOO_SOCKET_IFNAME") == _LOOPBACK["GLOO_SOCKET_IFNAME"]


def listen_on(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
