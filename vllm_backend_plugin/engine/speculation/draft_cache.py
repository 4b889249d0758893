"""The KV cache of a draft model or a head. It follows the served model's blocks, unscheduled."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs, get_shared_kv_cache_layers

from vllm_backend_models.batch import Batch, Pages
from vllm_backend_plugin.runtime.kv_memory import cache_memory


class Run(NamedTuple):
    """The tokens of one request that a step takes, from the position `start` on."""

    row: int
    start: int
    tokens: np.ndarray
    keys: int | None = None
    """How many cached tokens they attend to, if they add none themselves."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class DraftCache:
    def __init__(self, config: VllmConfig, served_layers: Mapping[str, Any]) -> None:
        """Takes the attention layers of `config`. It may list the `served_layers` too."""
        self._config, steps = config, config.scheduler_config
        self.most_tokens, self._most_requests = steps.max_num_batched_tokens, steps.max_num_seqs
        self.tensors: list[torch.Tensor] = []
        self._layers = config.compilation_config.static_forward_context
        self._own = {
            name for name, each in self._layers.items() if served_layers.get(name) is not each
        }

    def specs(self) -> dict[str, Any]:
        layers = get_kv_cache_layer_configs(self._config)
        return {name: each.spec for name, each in layers.items() if name in self._own}

    def allocate(self, served: Any, tables: Any) -> None:
        """Takes the served model's `KVCacheConfig`, and the runner's block tables."""
        groups, longest = served.kv_cache_groups, self._config.model_config.max_model_len
        self._tables, self._counts = tables.block_tables_np, tables.num_blocks_np
        # It follows the group that keeps its blocks longest.
        reaches = [(x.sliding_window_reach or longest) if _has_keys(x) else 0 for x in groups]
        self.reach, self.group = max(reaches), int(np.argmax(reaches))
        self.block_size = groups[self.group].block_size
        self._groups = dict.fromkeys(self._own, self.group)
        for name, spec in self.specs().items():
            sizes = spec.num_heads, self.block_size, spec.state_content_size_bytes
            memory = cache_memory((shape := torch.Size([served.num_blocks, *sizes])).numel())
            self._layers[name].kv_cache = memory.view(shape).view(spec.dtype)
            self.tensors.append(self._layers[name].kv_cache)
        for name, owner in get_shared_kv_cache_layers(self._config).items():
            self._layers[name].kv_cache = self._layers[owner].kv_cache
            if name in self._own and owner not in self._own:
                self._groups[name] = [owner in each.layer_names for each in groups].index(True)
        # Graphs read these buffers.
        self._tokens = np.zeros(self.most_tokens, np.int32)
        self._positions, self._slots = np.zeros((2, self.most_tokens), np.int64)
        self._starts, self._lengths = np.zeros((2, self._most_requests + 1), np.int32)
        self._gathered = {i: np.zeros_like(self._tables[i]) for i in set(self._groups.values())}

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Follows vLLM where it copies a block, for a request that shares only the start of it."""
        for tensor, (source, destination) in product(self.tensors, copies):
            tensor[destination] = tensor[source]

    def room(self, rows: np.ndarray) -> np.ndarray:
        """Returns how many tokens the blocks of each request hold."""
        allocated = self._counts[self.group, rows] * self.block_size
        return np.minimum(allocated, self._config.model_config.max_model_len)

    def slots(self, row: int, start: int, end: int) -> np.ndarray:
        blocks, offsets = np.divmod(np.arange(start, end), self.block_size)
        return self._tables[self.group][row, blocks].astype(np.int64) * self.block_size + offsets

    def batch(self, runs: Sequence[Run]) -> Batch:
        starts = [0, *accumulate(len(run.tokens) for run in runs)]
        # The served model may have more rows, as padding. Any token can stand in for those.
        last_token = self._config.model_config.get_vocab_size() - 1
        for index, run in enumerate(runs):
            own = slice(starts[index], starts[index + 1])
            self._tokens[own] = np.minimum(run.tokens, last_token)
            self._positions[own] = np.arange(run.start, run.end)
            self._slots[own] = -1 if run.keys else self.slots(run.row, run.start, run.end)
            self._lengths[index] = run.keys or run.end
            for group, table in self._gathered.items():
                used = slice(self._counts[group, run.row] or None)
                table[index, used] = self._tables[group][run.row, used]
        size, count = starts[-1], len(runs)
        self._starts[: count + 1] = starts
        buffers = self._tokens[:size], self._positions[:size], self._slots[:size]
        tokens, positions, slots = map(torch.from_numpy, buffers)
        begins, lengths = map(torch.from_numpy, (self._starts[: count + 1], self._lengths[:count]))
        longest = max(len(run.tokens) for run in runs)
        pages = {
            group: Pages(slots, torch.from_numpy(table[:count]), begins, lengths, longest)
            for group, table in self._gathered.items()
        }
        if self._config.model_config.uses_mrope:  # Text has the same position on every axis.
            positions = positions.expand(3, -1)
        by_layer = {name: pages[group] for name, group in self._groups.items()}
        return Batch(tokens, positions, None, None, by_layer)


def _has_keys(group: Any) -> bool:
    return all(isinstance(spec, AttentionSpec) for spec in group.kv_cache_specs.values())
