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
    return min((limit for limit, _ in _memory_limits()), default=None)


def free_memory() -> int | None:
    """Returns what the tightest limit leaves, after every process that it covers."""
    return min((limit - held for limit, held in _memory_limits()), default=None)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yields each limit, with the memory under it that Linux cannot take back."""
    for group in _groups("memory"):
        words = _words(group / "memory.stat")
        figures = dict(zip(words[::2], words[1::2], strict=True))
        kinds = ("total_rss", "total_shmem") if "total_rss" in figures else ("anon", "shmem")
        held = sum(int(figures.get(kind, 0)) for kind in kinds)
        for word in (
            *_words(group / "memory.max"),
            *_words(group / "memory.high"),  # past it, Linux slows the group to a crawl
            *_words(group / "memory.limit_in_bytes"),
            figures.get("hierarchical_memory_limit", ""),  # of groups above, which may be hidden
        ):
            if word.isdecimal() and int(word) < _UNLIMITED:
                yield int(word), held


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
