"""vLLM's KV connector, which joins the scheduler's `Index` to the workers' `Transfers`."""

from dataclasses import dataclass, field
from typing import Any

from blake3 import blake3
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    CacheHitSource,
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.request import Request

from vllm_backend_plugin.engine.disk_cache.index import Index, Transfer
from vllm_backend_plugin.engine.disk_cache.keys import engine_digest, engine_folder, model_folders
from vllm_backend_plugin.engine.disk_cache.transfers import Transfers
from vllm_backend_plugin.settings import Settings
from vllm_backend_plugin.weights.sources.hub import short_name


@dataclass
class Orders(KVConnectorMetadata):
    """What the workers must do with one step."""

    folder: str
    saves: list[list[Transfer]] = field(default_factory=list)
    loads: dict[str, list[Transfer]] = field(default_factory=dict)
    reused_blocks: list[int] = field(default_factory=list)
    is_idle: bool = False
    """Whether the step has no tokens."""


class DiskConnector(KVConnectorBase_V1, SupportsHMA):
    _cache_hit_source = CacheHitSource.DISK
    _transfers: Transfers | None = None

    def __init__(self, vllm_config: VllmConfig, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._groups = kv_cache_config.kv_cache_groups
        self._digest = engine_digest(vllm_config, self._groups)
        self._name = short_name(vllm_config.model_config.model)
        self._settings = Settings.parse(vllm_config.additional_config)

    # The scheduler calls these.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        folder = engine_folder(self._settings.prefix_cache_folder, self._name, self._digest)
        self._index, self._orders = Index(kv_cache_manager, folder), Orders(folder.name)
        self._computed: dict[str, int] = {}
        self._has_loaded: set[str] = set()
        pool = kv_cache_manager.block_pool
        get_new_blocks = pool.get_new_blocks

        # vLLM tells no connector when it reuses a block, unless the connector holds it until then.
        def get_and_note(count: int) -> Any:
            blocks = get_new_blocks(count)
            self._orders.reused_blocks += [each.block_id for each in blocks]
            return blocks

        pool.get_new_blocks = get_and_note

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        if request.request_id in self._has_loaded:  # A load that has failed might fail for ever.
            return 0, False
        self._computed[request.request_id] = num_computed_tokens
        more = self._index.longest_on_disk(request, num_computed_tokens) - num_computed_tokens
        return more, more > 0

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        computed = self._computed.pop(request.request_id, 0)
        if num_external_tokens:
            length = computed + num_external_tokens
            needed = self._index.to_load(request, computed, length, blocks.get_block_ids())
            self._orders.loads[request.request_id] = needed
            self._has_loaded.add(request.request_id)

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        self._computed.pop(request.request_id, None)
        self._has_loaded.discard(request.request_id)
        return False, None

    def save(self, request: Request) -> None:
        """Orders a request's prefixes to be written, once all its blocks have their hashes."""
        if transfers := self._index.to_save(request):
            self._orders.saves.append(transfers)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders, self._orders = self._orders, Orders(self._orders.folder)
        orders.is_idle = not scheduler_output.total_num_scheduled_tokens
        return orders

    # A worker calls these.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        settings, ranks = self._settings, get_tp_group()
        rank = get_pp_group().rank_in_group * ranks.world_size + ranks.rank_in_group
        layers = [sorted(group.layer_names) for group in self._groups]
        secret = blake3(self._digest + repr(layers).encode()).digest()
        limit = settings.prefix_cache_gib and settings.prefix_cache_gib * 2**30
        self._transfers = Transfers(settings.prefix_cache_folder, limit, rank, secret)
        for group, names in enumerate(layers):
            # Layers that share their keys and values have one tensor.
            tensors = {kv_caches[name].data_ptr(): kv_caches[name] for name in names}
            self._transfers.caches[group] = list(tensors.values())

    def add_caches(self, group: int, tensors: list[Tensor]) -> None:
        """Adds tensors that use a group's block ids, as a drafting head's cache does."""
        assert self._transfers
        self._transfers.caches[group] += tensors

    def expect_last_prefix(self) -> None:
        """Only the scheduler knows this engine's folder, so all of the model's are looked at."""
        assert self._transfers
        folders = model_folders(self._settings.prefix_cache_folder, self._name)
        self._transfers.expect_last_prefix(folders)

    def before_step(self, orders: Orders) -> None:
        """Must come before the runner copies or zeroes any block."""
        assert self._transfers
        for transfers in orders.saves:
            self._transfers.save(orders.folder, transfers)
        self._transfers.note_reused(orders.reused_blocks)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        assert self._transfers
        orders = self._get_connector_metadata()
        for request, transfers in orders.loads.items():
            self._transfers.load(orders.folder, request, transfers)
        if orders.is_idle:
            self._transfers.wait_a_moment()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        assert self._transfers
        ended = self._transfers.ended_loads()
        failed = {name for name, is_whole in ended.items() if not is_whole}
        return KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def shutdown(self) -> None:
        if self._transfers:
            self._transfers.shutdown()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing, since a request runs only when all its blocks are there."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since blocks are written when their request has ended."""

    def wait_for_save(self) -> None:
        """Does nothing, since no step waits for a write."""
