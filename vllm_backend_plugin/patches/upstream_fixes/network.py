"""Keeps a single-host server's internal sockets on loopback. Only its HTTP port is exposed."""

from contextlib import suppress
from socket import socket
from typing import Any

from torch.distributed.rendezvous import _create_c10d_store
from vllm.distributed.utils import create_tcp_store

from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.system import network

INTERFACE_PATCHES = PatchSet(
    "Gloo listens on the address of the host's name, even for one worker, and vLLM has no hook "
    "around the start of its workers."
)


@INTERFACE_PATCHES.wraps("vllm.v1.executor.abstract.Executor.__init__")
def _start_workers(original: Method, self: Any, vllm_config: Any) -> None:
    with network.loopback_unless_hosts_differ(vllm_config.parallel_config):
        original(self, vllm_config)


@INTERFACE_PATCHES.wraps("vllm.config.parallel.ParallelConfig.stateless_init_dp_group")
def _join_replicas(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    with network.loopback_unless_hosts_differ(self):
        return original(self, *args, **kwargs)


STORE_PATCHES = PatchSet(
    "Replicas meet at torch's TCPStore, which listens on every address, whichever it is given."
)


@STORE_PATCHES.replaces("vllm.distributed.utils.create_tcp_store")
@STORE_PATCHES.replaces("vllm.distributed.parallel_state.create_tcp_store")
def _create_store(host: str, port: int, listen_socket: socket | None = None, **kwargs: Any) -> Any:
    if kwargs.get("is_master") and listen_socket is None and network.is_loopback(host):
        listen_socket = network.listen_on(host, port)
        port = listen_socket.getsockname()[1]
    return create_tcp_store(host, port, listen_socket, **kwargs)


@STORE_PATCHES.replaces("torch.distributed.rendezvous._create_c10d_store")
def _create_rendezvous_store(
    hostname: str, port: int, rank: int, world_size: int, timeout: Any, use_libuv: bool = True
) -> Any:
    """Creates torch's rendezvous store, on loopback only if gloo is: a script's may span hosts."""
    if rank == 0 and network.gloo_is_on_loopback():
        options = {"world_size": world_size, "timeout": timeout, "use_libuv": use_libuv}
        with suppress(OSError):  # The port is taken, perhaps by a store that torch can share.
            return _create_store(hostname, port, is_master=True, multi_tenant=True, **options)
    return _create_c10d_store(hostname, port, rank, world_size, timeout, use_libuv)
