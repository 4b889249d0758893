"""Leaves none of vLLM's sockets, locks and rendezvous files behind."""

import os
import secrets
from multiprocessing.util import get_temp_dir
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from vllm import envs
from vllm.model_executor.model_loader.weight_utils import get_lock
from vllm.utils.network_utils import get_open_zmq_ipc_path

from vllm_backend_plugin.patching import PatchSet

FILE_PATCHES = PatchSet(
    "vLLM puts its sockets, locks and rendezvous files in $TMPDIR, and leaves them."
)


def _private_path() -> Path:
    """Returns a new path in multiprocessing's folder, which children inherit and exit removes.

    The name is short, since a socket's whole path may have only 107 bytes.
    """
    return Path(get_temp_dir(), secrets.token_hex(8))


@FILE_PATCHES.replaces("vllm.v1.utils.get_open_zmq_ipc_path")
@FILE_PATCHES.replaces("vllm.v1.engine.utils.get_open_zmq_ipc_path")
@FILE_PATCHES.replaces("vllm.distributed.device_communicators.shm_broadcast.get_open_zmq_ipc_path")
def _socket_address() -> str:
    if envs.is_set("VLLM_RPC_BASE_PATH"):
        return get_open_zmq_ipc_path()
    return f"ipc://{_private_path()}"


@FILE_PATCHES.replaces("vllm.v1.executor.multiproc_executor.get_file_store_init_method")
def _multiproc_init_method() -> str:
    return f"file://{_private_path()}"


@FILE_PATCHES.replaces("vllm.v1.executor.uniproc_executor.get_file_store_init_method")
def _uniproc_init_method() -> str:
    """Returns the address of an unnamed file, which cannot outlive even a killed process.

    It is never closed, since torch opens its path again for as long as it keeps the store.
    """
    with TemporaryFile() as file:
        return f"file:///proc/self/fd/{os.dup(file.fileno())}"


@FILE_PATCHES.replaces("vllm.model_executor.model_loader.weight_utils.get_lock")
def _download_lock(model_name_or_path: str | Path, cache_dir: str | None = None) -> Any:
    """Locks a download among one server's processes. Between servers, the hub's client locks."""
    return get_lock(model_name_or_path, cache_dir or get_temp_dir())
