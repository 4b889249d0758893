"""Two hosts, as network namespaces joined by one link. Each has a /dev/shm of its own."""

import ctypes
import json
import os
import secrets
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from server import NO_DRAFTS, Server, launch

LINK = "link0"


class NoNamespacesError(RuntimeError):
    pass


def ip(command: str) -> bytes:
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True).stdout


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    @property
    def wrapper(self) -> list[str]:
        script = 'mount -t tmpfs tmpfs /dev/shm && exec "$@"'
        return ["ip", "netns", "exec", self.name, "sh", "-c", script, "sh"]

    @property
    def container(self) -> list[str]:
        """A `wrapper` under which the host's name is its address, and no variable names another."""
        script = f'hostname {self.address} && exec env -u VLLM_HOST_IP -u GLOO_SOCKET_IFNAME "$@"'
        return [*self.wrapper, "unshare", "--uts", "sh", "-c", script, "sh"]

    @property
    def environment(self) -> dict[str, str]:
        return {"VLLM_HOST_IP": self.address, "GLOO_SOCKET_IFNAME": LINK, "HF_HUB_OFFLINE": "1"}

    def set_link(self, state: str) -> None:
        ip(f"-n {self.name} link set {LINK} {state}")

    def bytes_sent(self) -> int:
        (link,) = json.loads(ip(f"-n {self.name} -s -j link show {LINK}"))
        return link["stats64"]["tx"]["bytes"]

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets that this thread opens meanwhile are on this host."""
        libc = ctypes.CDLL(None)
        with (
            Path("/proc/thread-self/ns/net").open() as own,
            Path("/run/netns", self.name).open() as there,
        ):
            assert libc.setns(there.fileno(), 0) == 0
            try:
                yield
            finally:
                assert libc.setns(own.fileno(), 0) == 0


@contextmanager
def two_hosts() -> Iterator[list[Host]]:
    pair = f"vbp{secrets.token_hex(4)}"
    hosts = [Host(f"{pair}-{i}", f"192.0.2.{i}") for i in (1, 2)]
    with ExitStack() as cleanup:
        try:
            for host in hosts:
                ip(f"netns add {host.name}")
                cleanup.callback(ip, f"netns delete {host.name}")
            ip(f"link add {LINK} netns {hosts[0].name} type veth peer {LINK} netns {hosts[1].name}")
            subprocess.run([*hosts[0].wrapper, "true"], check=True, capture_output=True)
        except FileNotFoundError:
            raise NoNamespacesError(
                "Network namespaces need the ip command, from iproute2."
            ) from None
        except subprocess.CalledProcessError as error:
            cause = f"This user may not make network namespaces: {error.stderr.decode()}"
            raise NoNamespacesError(cause) from None
        for host in hosts:
            ip(f"-n {host.name} address add {host.address}/24 dev {LINK}")
            ip(f"-n {host.name} link set lo up")
            host.set_link("up")
        yield hosts


@contextmanager
def on_two_hosts(
    arguments: Sequence[str], logs: Path, environment: Mapping[str, str], a_core_each: bool = False
) -> Iterator[tuple[list[Host], list[Server]]]:
    """Serves on both. Only a thread that has entered the first host reaches the server."""
    with two_hosts() as hosts, ExitStack() as stack:
        shared, servers = [*arguments, "--nnodes=2", f"--master-addr={hosts[0].address}"], []
        for rank, host in enumerate(hosts):
            role = [f"--node-rank={rank}", *["--headless"] * rank]
            core = (
                ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[rank])] if a_core_each else []
            )
            own = {**environment, **host.environment}
            started = launch(NO_DRAFTS + shared + role, logs / host.name, own, host.wrapper + core)
            servers.append(stack.enter_context(started))
        with hosts[0].entered():
            servers[0].wait_until_ready()
        yield hosts, servers
