"""A worker's part: it moves blocks between its KV cache and the disk, on threads of their own."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import chain, compress
from pathlib import Path

import torch
from torch import Tensor
from vllm.logger import init_logger

from vllm_backend_plugin.engine.disk_cache import files
from vllm_backend_plugin.engine.disk_cache.index import Transfer
from vllm_backend_plugin.system.pages import fault_in

logger = init_logger(f"vllm.{__name__}")

_READERS, _SPARE_BLOCKS, _MOMENT_SECONDS = 4, 4, 0.05


class Transfers:
    def __init__(self, root: Path, limit: float | None, rank: int, secret: bytes) -> None:
        """`secret` keys the checksums, so that no worker takes what one unlike it has written."""
        self._room, self._rank, self._secret = files.Room(root, limit), rank, secret
        self._root = root
        self.caches: dict[int, list[Tensor]] = {}
        """Each group's tensors, which have a row for each block."""
        self._reader, self._writer = ThreadPoolExecutor(_READERS), ThreadPoolExecutor(1)
        self._loads: dict[str, list[Future[bool]]] = {}
        self._reuses: Counter[int] = Counter()

    def expect_last_prefix(self, folders: Iterable[Path]) -> None:
        """Readies the files and the memory for the likeliest first request.

        In a virtual machine, touching new memory can take ten times as long as the load itself.
        """
        if entries := files.last_used(folders, self._rank):
            for entry in entries:
                files.read_ahead(entry)
            for tensor in chain(*self.caches.values()):
                if tensor.is_cpu:  # vLLM gives out its blocks in order.
                    fault_in(tensor[: len(entries) + _SPARE_BLOCKS])

    def save(self, folder: str, transfers: Sequence[Transfer]) -> None:
        """Starts to write a prefix's blocks. They are not held, so a reused one is left out."""
        reuses = {each.block: self._reuses[each.block] for each in transfers}
        self._writer.submit(self._write, folder, transfers, reuses)

    def note_reused(self, blocks: Iterable[int]) -> None:
        """Takes the blocks that have been given to requests, before anything overwrites them."""
        self._reuses.update(blocks)

    def load(self, folder: str, request: str, transfers: Sequence[Transfer]) -> None:
        self._loads[request] = [self._reader.submit(self._read, folder, x) for x in transfers]
        self._writer.submit(files.mark_used, [self._file(folder, each) for each in transfers])

    def wait_a_moment(self) -> None:
        """Leaves the cores and the GIL to the readers, which a run of empty steps would take."""
        wait([*chain(*self._loads.values())], _MOMENT_SECONDS)

    def ended_loads(self) -> dict[str, bool]:
        """Tells, of each request whose load has just ended, whether it has all its blocks."""
        ended = [name for name, reads in self._loads.items() if all(x.done() for x in reads)]
        return {name: all(read.result() for read in self._loads.pop(name)) for name in ended}

    def shutdown(self) -> None:
        """Waits for the writes, so that the next start finds the last answer."""
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()

    @torch.inference_mode()
    def _read(self, folder: str, transfer: Transfer) -> bool:
        rows = self._rows(transfer)
        on_host = [row if row.is_cpu else torch.empty_like(row, device="cpu") for row in rows]
        is_whole = files.read(file := self._file(folder, transfer), _parts(on_host), self._secret)
        for row, read in zip(rows, on_host, strict=True):
            if not is_whole:  # Attention multiplies unused slots by zero, which a NaN survives.
                row.zero_()
            elif read is not row:
                row.copy_(read)
        if not is_whole:
            logger.warning("%s is damaged or gone, so its tokens are computed again.", file)
        return is_whole

    def _write(self, folder: str, transfers: Sequence[Transfer], reuses: Mapping[int, int]) -> None:
        def is_unchanged(block: int) -> bool:
            return self._reuses[block] == reuses[block]

        try:
            paths = [self._file(folder, each) for each in transfers]
            files.mark_used(paths)  # or making room might drop the prefix's start
            rows, missing = list(map(self._rows, transfers)), [not x.exists() for x in paths]
            count = self._room.make([sum(map(len, each)) for each in rows], missing)
            for index in compress(range(count), missing):
                if (is_valid := partial(is_unchanged, transfers[index].block))():
                    files.write(paths[index], _parts(rows[index]), self._secret, is_valid)
            files.mark_used(paths)
            if count < len(transfers):
                logger.warning_once(
                    "A prompt does not fit in %s. Free its disk, or raise prefix_cache_gib.",
                    self._root,
                )
        except OSError as error:
            logger.warning_once("Prefixes cannot be kept in %s: %s.", self._root, error.strerror)

    def _file(self, folder: str, transfer: Transfer) -> Path:
        return self._root / folder / files.file_name(transfer.key, transfer.group, self._rank)

    def _rows(self, transfer: Transfer) -> list[Tensor]:
        """Returns a block's bytes in each of its group's tensors."""
        return [x[transfer.block].view(-1).view(torch.uint8) for x in self.caches[transfer.group]]


def _parts(rows: Sequence[Tensor]) -> list[memoryview]:
    return [row.cpu().numpy().data for row in rows]
