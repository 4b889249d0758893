"""The limits of this process's control group and of those above it, in either version.

vLLM's own readers miss a quota in a container that sees only its own group, and a memory limit
that is not at the root.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_UNLIMITED = 1 << 62  # version 1 writes "none" as a number above this


def cpu_quota() -> float | None:
    quotas = []
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdecimal():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limit() -> int | None:
    files = (
        g / name for g in _groups("memory") for name in ("memory.max", "memory.limit_in_bytes")
    )
    limits = (int(word) for file in files for word in _words(file) if word.isdecimal())
    return min((limit for limit in limits if limit < _UNLIMITED), default=None)


def _groups(controller: str) -> Iterator[Path]:
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield _MOUNT / (controller if controllers else "") / group


def _words(file: Path) -> list[str]:
    return _read(file).split()


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text()
    return ""
