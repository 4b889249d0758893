"""The worker and the attention of `ChipPlatform`."""

import torch
from torch.nn import functional
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu import attn_utils
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


class ChipAttention(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, *_, **__):
        self.scale = scale

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        """The cache is [blocks, heads, block size, a key and then a value]."""
        slots, size = attn_metadata.slot_mapping, kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = torch.cat([key, value], dim=-1)
        length = int(attn_metadata.seq_lens[0])
        cached = kv_cache[attn_metadata.block_table_tensor[0]].transpose(0, 1).flatten(1, 2)
        visible = torch.ones(len(query), length, dtype=torch.bool).tril(length - len(query))
        inputs = query.transpose(0, 1), *cached[:, :length].chunk(2, dim=-1), visible
        attended = functional.scaled_dot_product_attention(
            *inputs, scale=self.scale, enable_gqa=True
        )
        return output.copy_(attended.transpose(0, 1))


class ChipMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class ChipAttentionBackend(AttentionBackend):
    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: ChipAttention)
    get_builder_cls = staticmethod(lambda: ChipMetadataBuilder)
    supported_kv_cache_layouts = staticmethod(lambda: (KVCacheLayout.LBHNC,))


class ChipWorker(WorkerBase):
    def init_device(self):
        cleanup_dist_env_and_memory()  # An earlier engine's groups may have no experts.
        self.device, self.logits = torch.device("cpu"), []
        with set_current_vllm_config(self.vllm_config):
            init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
            ensure_model_parallel_initialized(1, 1)

    def load_model(self, **_):
        with set_current_vllm_config(self.vllm_config):
            self.model = get_model(vllm_config=self.vllm_config)

    def get_model(self):
        return self.model

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return attn_utils.get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def initialize_from_config(self, kv_cache_config):
        config, self.caches = self.vllm_config, kv_cache_config
        self.groups, sizes = attn_utils.init_attn_backend(kv_cache_config, config, self.device)
        layers = config.compilation_config.static_forward_context
        attn_utils.init_kv_cache(layers, kv_cache_config, self.device, sizes, config)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def reset_encoder_cache(self):
        pass

    @torch.inference_mode()
    def execute_model(self, scheduler_output):
        for new in scheduler_output.scheduled_new_reqs:
            self.tokens, self.done = list(new.prompt_token_ids), 0
            self.blocks = [list(each) for each in new.block_ids]
        for added in filter(None, scheduler_output.scheduled_cached_reqs.new_block_ids):
            self.blocks = [old + new for old, new in zip(self.blocks, added, strict=True)]
        names, sampled = list(scheduler_output.num_scheduled_tokens), []
        if count := scheduler_output.total_num_scheduled_tokens:
            self.logits.append(self.model.compute_logits(self._forward(count)))
            self.done += count
            own = [int(self.logits[-1][-1].argmax())] if self.done == len(self.tokens) else []
            self.tokens, sampled = self.tokens + own, [own]
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)

    def _forward(self, count):
        positions, end = torch.arange(self.done, self.done + count), self.done + count
        tables = [torch.tensor([each], dtype=torch.int32) for each in self.blocks]
        slots = [
            table[0, positions // group.block_size] * group.block_size
            + positions % group.block_size
            for table, group in zip(tables, self.caches.kv_cache_groups, strict=True)
        ]
        starts, lengths = torch.tensor([0, count]).int(), torch.tensor([end]).int()
        metadata = attn_utils.build_attn_metadata(
            self.groups, 1, count, starts, count, lengths, end, tables, slots, self.caches
        )
        by_layer = attn_utils.build_slot_mappings_by_layer(slots, self.caches)
        with set_forward_context(metadata, self.vllm_config, slot_mapping=by_layer):
            return self.model(torch.tensor(self.tokens[self.done : end]), positions)
