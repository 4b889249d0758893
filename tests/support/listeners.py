"""Watches on which addresses anything listens, even for a moment."""

import ipaddress
import struct
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

LISTEN = "0A"


def _listening(table):
    table.seek(0)
    for _, local, _, state, *_ in map(str.split, table.read().splitlines()[1:]):
        if state == LISTEN:
            digits = bytes.fromhex(local.partition(":")[0])
            words = struct.unpack(f">{len(digits) // 4}I", digits)  # Each is in the host's order.
            yield str(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words)))


@contextmanager
def listening_addresses():
    """Yields a set, which fills with those of this thread's network namespace."""
    addresses, done = set(), threading.Event()
    with ExitStack() as stack:
        files = Path("/proc/thread-self/net").glob("tcp*")
        tables = [stack.enter_context(file.open()) for file in files]

        def watch():
            while not done.wait(0.02):
                addresses.update(address for table in tables for address in _listening(table))

        watcher = threading.Thread(target=watch)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(done.set)
        yield addresses
