"""The scheduler's part: which blocks make up a prefix, and whether memory or the disk has them."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request

from vllm_backend_plugin.engine.disk_cache import files
from vllm_backend_plugin.engine.disk_cache.keys import prefix_keys


class Transfer(NamedTuple):
    """A block of one KV cache group, and the key of the prefix that it ends."""

    key: str
    group: int
    block: int


class Index:
    def __init__(self, cache_manager: Any, folder: Path) -> None:
        """Takes vLLM's `KVCacheManager`, and the folder of this engine's entries."""
        self._folder, self._pool = folder, cache_manager.block_pool
        self._managers = cache_manager.coordinator.single_type_managers
        self._unit = self._pool.hash_block_size

    def longest_on_disk(self, request: Request, computed: int) -> int:
        """Returns how many of the request's tokens it can skip, given the `computed` ones."""
        keys = prefix_keys(request, request.num_tokens - 1, self._unit)  # The last gives logits.

        @cache
        def exists(end: int, group: int) -> bool:
            # If another rank lacks its entry, the load fails, and the tokens are computed.
            return files.exists(self._folder / files.file_name(keys[end], group, rank=0))

        for length in reversed(keys):
            if length <= computed:
                break
            if all(exists(end, group) for group, _, end in self._blocks(computed, length)):
                return length
        return computed

    def to_load(self, request: Request, computed: int, length: int, ids: Any) -> list[Transfer]:
        """Lists the blocks from `computed` tokens to `length`. `ids` has each group's table."""
        keys = prefix_keys(request, length, self._unit)
        needed = sorted(self._blocks(computed, length), key=lambda each: each[2])
        return [Transfer(keys[end], group, ids[group][index]) for group, index, end in needed]

    def to_save(self, request: Request) -> list[Transfer]:
        """Lists the blocks that memory holds for any prefix of a request that has ended."""
        keys = prefix_keys(request, len(request.block_hashes) * self._unit, self._unit)
        recurrent = [each for each in self._managers if isinstance(each, MambaManager)]
        # These states still belong to running requests, whose next step will change them.
        changing = {x.block_id for each in recurrent for _, x in each._partial_hit_reqs.values()}
        transfers = []
        for (end, key), block_hash in zip(keys.items(), request.block_hashes, strict=False):
            found = {}
            for group in range(len(self._managers)):
                blocks = self._pool.get_cached_block(block_hash, [group])
                if blocks and blocks[0].block_id not in changing:
                    found[group] = blocks[0].block_id
            # A prefix that ends inside a block is of use only where every group has it.
            for group, block in found.items():
                if len(found) == len(self._managers) or end % self._managers[group].block_size == 0:
                    transfers.append(Transfer(key, group, block))
        return transfers

    def _blocks(self, computed: int, length: int) -> Iterator[tuple[int, int, int]]:
        """Yields the group, index and end of each block that a prefix needs, last first."""
        for group, manager in enumerate(self._managers):
            size = manager.block_size
            first = max(computed, manager.get_num_skipped_tokens(length)) // size
            for index in reversed(range(first, -(-length // size))):
                yield group, index, min((index + 1) * size, length)
