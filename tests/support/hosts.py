"""Two hosts, as network namespaces joined by one link. Each has a /dev/shm of its own."""

import ctypes
import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

LINK = "link0"


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True).stdout


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    @property
    def wrapper(self):
        script = 'mount -t tmpfs tmpfs /dev/shm && exec "$@"'
        return ["ip", "netns", "exec", self.name, "sh", "-c", script, "sh"]

    @property
    def environment(self):
        return {"VLLM_HOST_IP": self.address, "GLOO_SOCKET_IFNAME": LINK, "HF_HUB_OFFLINE": "1"}

    def set_link(self, state):
        ip(f"-n {self.name} link set {LINK} {state}")

    def bytes_sent(self):
        (link,) = json.loads(ip(f"-n {self.name} -s -j link show {LINK}"))
        return link["stats64"]["tx"]["bytes"]

    @contextmanager
    def entered(self):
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
def two_hosts():
    hosts = [Host(f"vbp{os.getpid()}-{i}", f"192.0.2.{i}") for i in (1, 2)]
    with ExitStack() as cleanup:
        try:
            for host in hosts:
                ip(f"netns add {host.name}")
                cleanup.callback(ip, f"netns delete {host.name}")
            ip(f"link add {LINK} netns {hosts[0].name} type veth peer {LINK} netns {hosts[1].name}")
            subprocess.run([*hosts[0].wrapper, "true"], check=True, capture_output=True)
        except FileNotFoundError:
            pytest.skip("Network namespaces need the ip command, from iproute2.")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"This user may not make network namespaces: {error.stderr.decode()}")
        for host in hosts:
            ip(f"-n {host.name} address add {host.address}/24 dev {LINK}")
            ip(f"-n {host.name} link set lo up")
            host.set_link("up")
        yield hosts
