import os

import pytest
import torch
from transformers import AutoConfig, LlamaConfig
from vllm.config import CacheConfig, ModelConfig

from hybrids import QWEN3_5_0_8B
from support.cgroups import lay_out_cgroups
from vllm_backend_plugin.patches.required.kernels import KV_MEMORY_PATCHES
from vllm_backend_plugin.runtime.kv_memory import GIB, host_cache_bytes
from vllm_backend_plugin.startup.splits import recommended_split, stage_sizes, wasted_nodes
from vllm_backend_plugin.system import cgroups, host


@pytest.fixture
def two_nodes_of_four_cores_with_two_threads_each(tmp_path, monkeypatch):
    for cpu in range(16):
        topology = tmp_path / f"cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology.parent / f"node{cpu % 8 // 4}").mkdir()
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr(host, "_CPU_TOPOLOGY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("VLLM_OMP_NUM_THREADS_SET_BY_VLLM", raising=False)


@pytest.mark.usefixtures("two_nodes_of_four_cores_with_two_threads_each")
@pytest.mark.parametrize(
    "shares",
    [
        [[0, 1, 2, 3, 4, 5, 6, 7]],
        [[0, 1, 2, 3], [4, 5, 6, 7]],
        [[0, 1], [2, 3], [4, 5, 6, 7]],
        [[0, 1], [2, 3], [4, 5], [6, 7]],
        [[0], [0], [1], [2], [3], [4], [5], [6], [7]],
    ],
    ids=len,
)
def test_workers_get_whole_cores_of_one_node(shares):
    for index, share in enumerate(shares):
        assert host.worker_cores(index, len(shares)) == [{core, core + 8} for core in share]


@pytest.mark.usefixtures("two_nodes_of_four_cores_with_two_threads_each")
def test_only_a_worker_that_is_kept_to_one_of_several_nodes_has_its_own(monkeypatch):
    assert host.own_node() is None
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5, 12})
    assert host.own_node() == "node1"


HEADS = {
    2: {"num_attention_heads": 2},
    4: {"num_attention_heads": 4},
    24: {"num_attention_heads": 24, "num_key_value_heads": 8, "hidden_size": 3072},
}
TENSOR, PIPELINE, DATA = (f"--{kind}-parallel-size" for kind in ("tensor", "pipeline", "data"))


@pytest.mark.parametrize(
    ("nodes", "heads", "gib", "for_latency", "for_throughput"),
    [
        (1, 4, 1, *["one worker, which is the default"] * 2),
        (2, 4, 1, f"{TENSOR} 2", f"{DATA} 2"),
        (4, 2, 1, f"{TENSOR} 2 {DATA} 2", f"{DATA} 4"),
        (4, 4, 12, f"{TENSOR} 4", f"{TENSOR} 2 {DATA} 2"),
        (6, 24, 1, f"{TENSOR} 2 {DATA} 3", f"{DATA} 6"),
        (3, 4, 20, f"{PIPELINE} 3", f"{PIPELINE} 3"),
    ],
)
def test_the_split_suits_the_nodes_and_the_model(
    nodes, heads, gib, for_latency, for_throughput, tmp_path, monkeypatch
):
    LlamaConfig(**HEADS[heads], architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    model = ModelConfig(str(tmp_path), skip_tokenizer_init=True)
    monkeypatch.setattr(host, "node_count", lambda: nodes)
    monkeypatch.setattr(host, "total_memory", lambda: 64 * GIB)
    assert [*recommended_split(model, gib * GIB).values()] == [for_latency, for_throughput]
    assert wasted_nodes(model, workers=nodes) is None
    if nodes > 1:
        assert wasted_nodes(model, workers=1).startswith(f"One worker spans {nodes} NUMA nodes")
    if nodes > 2:
        assert f"leave {nodes - 2} of {nodes} NUMA nodes idle. Try --" in wasted_nodes(model, 2)


def test_a_large_head_leaves_no_stage_without_a_recurrent_layer(tmp_path):
    config = AutoConfig.for_model(**QWEN3_5_0_8B, architectures=["Qwen3_5ForCausalLM"])
    config.save_pretrained(tmp_path)
    model = ModelConfig(str(tmp_path), skip_tokenizer_init=True)
    assert [stage_sizes(model, stages) for stages in (2, 3)] == [[19, 5], None]


def test_a_host_that_shows_no_topology_is_one_node(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CPU_TOPOLOGY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 4, 5, 9})
    assert [host.worker_cores(index, 2) for index in (0, 1)] == [[{1}, {4}], [{5}, {9}]]


@pytest.mark.usefixtures("two_nodes_of_four_cores_with_two_threads_each")
def test_thread_count(monkeypatch):
    assert [host.thread_count(0, workers) for workers in (1, 2, 9)] == [8, 4, 1]
    monkeypatch.setenv("OMP_NUM_THREADS", "11")
    assert host.thread_count() == 11
    monkeypatch.setenv("VLLM_OMP_NUM_THREADS_SET_BY_VLLM", "1")
    assert host.thread_count() == 8
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 1.5)
    assert host.thread_count() == 1


def test_the_kv_cache_fits_a_memory_limit(monkeypatch):
    monkeypatch.setattr(host, "used_memory", lambda: GIB)
    monkeypatch.setattr(cgroups, "memory_limit", lambda: 2 * GIB)
    assert host_cache_bytes(CacheConfig(), workers=1) == GIB // 2
    assert host_cache_bytes(CacheConfig(), workers=2) == 0
    assert host_cache_bytes(CacheConfig(gpu_memory_utilization=0.625), workers=1) == GIB // 4
    assert host_cache_bytes(CacheConfig(kv_cache_memory_bytes=GIB), workers=1) == GIB
    with pytest.raises(ValueError, match=r"--kv-cache-memory-bytes leaves 3\.00 GiB.*1\.00 GiB"):
        host_cache_bytes(CacheConfig(kv_cache_memory_bytes=3 * GIB), workers=1)
    with pytest.raises(ValueError, match=r"--gpu-memory-utilization leaves -0\.50 GiB"):
        host_cache_bytes(CacheConfig(gpu_memory_utilization=0.25), workers=1)


def test_the_kv_cache_is_touched_only_as_it_fills():
    from vllm.v1.worker import utils

    KV_MEMORY_PATCHES.apply()
    before = host.used_memory()
    cache = utils._allocate_kv_cache_buffer(GIB, torch.device("cpu"))
    assert host.used_memory() - before < GIB // 16
    assert (len(cache), cache[-1]) == (GIB, 0)


V1_QUOTA = {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "quota", "limit"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": "4096"}, 1.5, 4096),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, None, None),
        (
            "0::/a/b",
            {"a/cpu.max": "5 10", "a/b/cpu.max": "30 10", "a/b/memory.max": "8192"},
            0.5,
            8192,
        ),
        # A container that is told its path on the host, but sees only its own group.
        (
            "3:cpu,cpuacct:/docker/1f\n2:memory:/docker/1f",
            V1_QUOTA | {"memory/memory.limit_in_bytes": "4096"},
            1.5,
            4096,
        ),
        (
            "3:cpu:/\n2:memory:/",
            V1_QUOTA
            | {"cpu/cpu.cfs_quota_us": "-1", "memory/memory.limit_in_bytes": "9223372036854771712"},
            None,
            None,
        ),
        ("", {}, None, None),
    ],
)
def test_cgroups_of_either_version(membership, files, quota, limit, tmp_path, monkeypatch):
    lay_out_cgroups(membership, files, tmp_path, monkeypatch)
    assert (cgroups.cpu_quota(), cgroups.memory_limit()) == (quota, limit)


@pytest.mark.parametrize(
    ("membership", "files", "limit", "free"),
    [
        ("0::/", {"memory.max": "900", "memory.stat": "anon 300\nfile 500\nshmem 100"}, 900, 500),
        # The limit above is looser, but the groups beside this one have used most of it.
        (
            "0::/a",
            {"a/memory.max": "500", "a/memory.stat": "anon 100"}
            | {"memory.max": "900", "memory.stat": "anon 850"},
            500,
            50,
        ),
        # The limit is on a group above, which the container cannot see.
        (
            "2:memory:/pod/container",
            {
                "memory/memory.limit_in_bytes": "9223372036854771712",
                "memory/memory.stat": "rss 1\nhierarchical_memory_limit 4096\ntotal_rss 1000",
            },
            4096,
            3096,
        ),
        ("0::/", {"memory.max": "max", "memory.stat": "anon 300"}, None, None),
        ("0::/", {"memory.max": "max", "memory.high": "800", "memory.stat": "anon 300"}, 800, 500),
        ("0::/a", {"a/memory.max": "900", "a/memory.high": "max", "memory.high": "700"}, 700, 700),
    ],
)
def test_what_a_cgroup_leaves_free(membership, files, limit, free, tmp_path, monkeypatch):
    lay_out_cgroups(membership, files, tmp_path, monkeypatch)
    assert (cgroups.memory_limit(), cgroups.free_memory()) == (limit, free)


def test_the_kv_cache_leaves_room_for_the_rest_of_the_cgroup(tmp_path, monkeypatch):
    files = {"memory.max": str(64 * GIB), "memory.stat": f"anon {62 * GIB}"}
    lay_out_cgroups("0::/", files, tmp_path, monkeypatch)
    assert 0 < host_cache_bytes(CacheConfig(), workers=1) < GIB
