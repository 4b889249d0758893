"""Lets a hybrid model's next prompt start near the end of an answer, or wherever prompts part.

A hybrid's blocks hold hundreds of tokens, and a prompt can start only where every group has a hash:
the recurrent ones for a state, and the attention for the keys before it. Inside a block, vLLM gives
both only to a prompt's end.
"""

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.request import Request


class Checkpoints:
    def __init__(self, cache_manager: Any, interval: int) -> None:
        """Takes vLLM's `KVCacheManager`. A state is kept after every `interval` tokens."""
        self._pool, self._interval = cache_manager.block_pool, interval
        managers = cache_manager.coordinator.single_type_managers
        self._recurrent = [each for each in managers if isinstance(each, MambaManager)]
        self._attention = [each for each in managers if isinstance(each, FullAttentionManager)]
        self._latest: dict[str, int] = {}
        """The position of each request's last checkpoint."""

    def keep_state(self, request: Request) -> None:
        """Keeps the state that a decode step has just left, if it is due, and drops the last."""
        name, position = request.request_id, request.num_computed_tokens
        is_due = position % self._interval == 0 and position > request.num_prompt_tokens
        if not is_due or request.num_in_flight_tokens or self._latest.get(name) == position:
            return
        if earlier := self._latest.get(name):
            self._drop_states(request, earlier)
        self._latest[name] = position
        for manager in self._recurrent:
            index, inside = divmod(position, manager.block_size)
            if inside:  # vLLM keeps the state at the end of a block itself.
                block = manager.req_to_blocks[name][index]
                self._add_hash(manager, request, block, position)
                # Before the next step changes the state, vLLM moves the hash to a copy of it.
                manager._partial_hit_reqs[name] = index, block

    def finish(self, request: Request, has_run: bool) -> None:
        """Makes the keys of a request that has ended findable at every unit of matching."""
        if has_run:
            self.keep_state(request)
            self._hash_keys(request)
        self._latest.pop(request.request_id, None)

    def _hash_keys(self, request: Request) -> None:
        unit = self._pool.hash_block_size
        end = request.num_computed_tokens - request.num_in_flight_tokens
        end = min(end // unit, len(request.block_hashes)) * unit
        for manager in self._attention:
            blocks = manager.req_to_blocks.get(request.request_id, ())
            # The longest goes first, since vLLM takes a longer hash to supersede a block's others.
            for position in range(min(end, len(blocks) * manager.block_size), 0, -unit):
                index, inside = divmod(position, manager.block_size)
                if inside:
                    self._add_hash(manager, request, blocks[index], position)

    def _add_hash(self, manager: Any, request: Request, block: Any, position: int) -> None:
        group = manager.kv_cache_group_id
        self._pool.cache_partial_block(request, block, position, group, manager.block_size)

    def _drop_states(self, request: Request, position: int) -> None:
        """Frees a checkpoint's blocks for the next one, or a long answer would fill the cache."""
        key = request.block_hashes[position // self._pool.hash_block_size - 1]
        for manager in self._recurrent:
            found = self._pool.get_cached_block(key, [manager.kv_cache_group_id])
            if found and position % manager.block_size:
                self._pool.deprioritize_blocks(found)
