"""The prefix cache on disk gives the same bits after a restart, and any fault costs only reuse."""

import os
import random
import stat
import subprocess
import sys
from contextlib import contextmanager
from threading import Event

import pytest
from vllm import SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest

from support.adapters import save_adapter
from support.checkpoints import VOCABULARY, save_tiny
from support.engines import engine
from support.families import FAMILIES
from support.heads import HEADS
from support.images import picture
from vllm_backend_errors import RefusalError
from vllm_backend_plugin.cli import run
from vllm_backend_plugin.engine.disk_cache import files, transfers

slow = pytest.mark.slow

PROMPT = random.Random(0).choices(range(3, VOCABULARY), k=140)
SCORED = {"seed": 0, "top_k": 3, "logprobs": 2, "ignore_eos": True, "detokenize": False}


@contextmanager
def server(model, folder, gib=None, **options):
    settings = {"prefix_cache_dir": str(folder), "prefix_cache_gib": gib}
    with engine(model, additional_config=settings, max_model_len=256, **options) as llm:
        yield llm
        # An engine in a process of its own takes these by itself. With stages, one only queues it.
        for _ in range(2):
            llm.llm_engine.step()


def ask(llm, prompt=PROMPT, tokens=5, adapter=None, **fields):
    """Returns the answer's log-probabilities, how many tokens were cached, and all the tokens."""
    params = SamplingParams(max_tokens=tokens, **SCORED)
    request = {"prompt_token_ids": prompt} | fields
    (result,) = llm.generate(request, params, lora_request=adapter, use_tqdm=False)
    answer = result.outputs[0]
    return answer.logprobs, result.num_cached_tokens, [*prompt, *answer.token_ids]


def stored(folder):
    return sorted(folder.glob("*/*"))


@pytest.fixture
def llama(tmp_path):
    save_tiny(tmp_path / "model", "llama")
    return tmp_path / "model"


@pytest.fixture
def filled(llama, tmp_path):
    """Returns the folder, and the answer that the prompt in it must get."""
    with server(llama, folder := tmp_path / "prefixes") as llm:
        expected = ask(llm)[0]
    return folder, expected


def assert_a_restart_keeps_a_chat(model, folder, **options):
    with server(model, folder, **options) as llm:
        first, none, chat = ask(llm, tokens=70)
    with engine(model, enable_prefix_caching=False, max_model_len=256, **options) as llm:
        expected = ask(llm, [*chat, 5])[0]
    with server(model, folder, **options) as llm:
        assert ask(llm, [*chat, 5])[:2] == (expected, 192)
    with server(model, folder, **options) as llm:
        assert (none, *ask(llm, tokens=70)[:2]) == (0, first, 128)


USUAL = "Gemma3", "DeepSeek-V2/V3", "Hunyuan", "Qwen3.5"


@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=() if x in USUAL else slow) for x in FAMILIES],
)
def test_a_restart_keeps_a_chat(family, tmp_path):
    FAMILIES[family].save(tmp_path)
    assert_a_restart_keeps_a_chat(tmp_path, tmp_path / "prefixes")


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache_dtype": "int8_per_token_head"},
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("family", ["Hunyuan", "Qwen3.5"])
def test_with_other_options(family, options, tmp_path):
    FAMILIES[family].save(tmp_path)
    assert_a_restart_keeps_a_chat(tmp_path, tmp_path / "prefixes", **options)


@pytest.mark.usefixtures("drafts_are_free")
def test_a_heads_cache_is_kept_too(tmp_path):
    def first_drafts():
        with server(tmp_path, tmp_path / "prefixes", speculation=True) as llm:
            params = SamplingParams(max_tokens=9, temperature=0)
            llm.llm_engine.add_request("only", {"prompt_token_ids": PROMPT}, params)
            (request,) = llm.llm_engine.engine_core.engine_core.scheduler.requests.values()
            drafts = []
            while llm.llm_engine.has_unfinished_requests():
                outputs = llm.llm_engine.step()
                drafts += request.spec_token_ids[:2]
            return drafts, outputs[0].num_cached_tokens

    HEADS["Qwen3.5"](tmp_path)
    (cold, none), (warm, cached) = first_drafts(), first_drafts()
    assert (none, cached) == (0, 128)
    assert cold == warm != []


def test_an_entry_serves_only_the_same_weights_settings_and_salt(llama, filled, monkeypatch):
    def cached(**options):
        with server(llama, filled[0], **options) as llm:
            return ask(llm)[1]

    with server(llama, filled[0], disable_log_stats=False) as llm:
        assert [ask(llm, cache_salt="a")[1], ask(llm)[1], ask(llm)[1]] == [0, 128, 128]
        by_source = {
            each.labels["source"]: each.value
            for each in llm.get_metrics()
            if each.name == "vllm:prompt_tokens_by_source"
        }
    assert by_source["local_cache_hit"] == by_source["external_kv_transfer"] == 128
    assert cached(dtype="float32") == 0
    assert cached(kv_cache_dtype="int8_per_token_head") == 0
    assert cached(hf_overrides={"rms_norm_eps": 0.1}) == 0
    assert cached(max_num_seqs=2, kv_cache_memory_bytes=32 << 20) == 128
    weights = bytearray((file := llama / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    file.write_bytes(weights)
    assert cached() == 0


def test_an_entry_serves_only_the_same_image_and_adapter(tmp_path):
    def cached(*cases):
        with server(tmp_path, tmp_path / "prefixes", enable_lora=True) as llm:
            return [
                ask(llm, prompt, 1, adapter, multi_modal_data={"image": picture(width, 64)})[:2]
                for width, adapter in cases
            ]

    model = HEADS["Qwen3.5 with images"](tmp_path).oracle.args[0]
    save_adapter(tmp_path / "adapter", model, ("down_proj",))
    adapter = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    roles = "vision_start", "image", "vision_end"
    prompt = [*(getattr(model.config, f"{role}_token_id") for role in roles), *PROMPT]
    cold = cached((64, None), (64, adapter))
    warm = cached((65, None), (64, adapter), (64, None))
    assert [tokens for _, tokens in cold + warm] == [0, 0, 0, 128, 128]
    assert [cold[0][0], cold[1][0]] == [warm[2][0], warm[1][0]]
    save_adapter(tmp_path / "adapter", model, ("down_proj",))
    assert cached((64, adapter))[0][1] == 0


def flip_a_bit(file):
    contents = bytearray(file.read_bytes())
    contents[100] ^= 1
    file.write_bytes(contents)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda file: os.truncate(file, 1000),
    "not a number": lambda file: file.write_bytes(b"\xff" * file.stat().st_size),
    "another's bytes": lambda file: file.write_bytes(stored(file.parents[1])[0].read_bytes()),
}


@pytest.mark.parametrize("family", ["Llama", "Qwen3.5"])
def test_a_damaged_entry_is_computed_and_written_again(family, tmp_path):
    FAMILIES[family].save(tmp_path)
    with server(tmp_path, folder := tmp_path / "prefixes") as llm:
        expected = ask(llm)[0]
        for damage in DAMAGE.values():
            llm.llm_engine.step()
            get_kv_transfer_group()._transfers._writer.submit(lambda: None).result()
            for file in stored(folder)[1:]:
                damage(file)
            assert llm.reset_prefix_cache()
            assert ask(llm)[:2] == (expected, 0)
    with server(tmp_path, folder) as llm:
        assert ask(llm)[:2] == (expected, 128)


def test_a_block_that_is_reused_before_it_is_written_is_left_out(llama, tmp_path):
    with server(llama, folder := tmp_path / "prefixes", num_gpu_blocks_override=9) as llm:
        get_kv_transfer_group()._transfers._writer.submit((slow_disk := Event()).wait)
        expected = ask(llm)[0]
        ask(llm, PROMPT[::-1], 100)  # It needs every block.
        slow_disk.set()
    with server(llama, folder) as llm:
        assert ask(llm)[:2] == (expected, 0)
        assert ask(llm, PROMPT[::-1])[1] == 128


def test_the_least_recently_used_go_first_and_a_prefixs_end_before_its_start(llama, filled):
    folder, _ = filled
    size = stored(folder)[0].stat().st_size
    (foreign := stored(folder)[0].with_name("notes.txt")).touch()
    others = [[token, *PROMPT] for token in (5, 6)]
    with server(llama, folder, gib=10.5 * size / 2**30) as llm:
        for prompt in others[0], PROMPT, others[1]:
            ask(llm, prompt)
    assert len(stored(folder)) == 10 + foreign.exists() == 11
    with server(llama, folder) as llm:
        assert [ask(llm, prompt)[1] for prompt in (PROMPT, *others)] == [128, 64, 128]


def test_a_prompt_that_passes_the_limit_keeps_its_start(llama, filled, tmp_path, plugin_log):
    size = stored(filled[0])[0].stat().st_size
    for cached in (0, 64, 64):
        with server(llama, tmp_path / "small", gib=2.5 * size / 2**30) as llm:
            assert ask(llm)[:2] == (filled[1], cached)
    assert any("does not fit" in each for each in plugin_log.messages)


def test_a_block_that_grows_while_it_is_written_stays_readable(tmp_path):
    block, file = bytearray(b"ab"), tmp_path / "model" / "entry"

    def parts():
        yield memoryview(block)
        block[1:] = b"c"

    files.write(file, parts(), bytes(32), lambda: True)
    assert files.read(file, [memoryview(loaded := bytearray(2))], bytes(32))
    assert loaded == b"ab"


def test_a_folder_that_cannot_be_searched_costs_only_the_reuse(llama, filled, tmp_path):
    # Unlike a lack of permission, so long a name stops root too.
    with server(llama, tmp_path / ("x" * 300)) as llm:
        assert ask(llm)[:2] == (filled[1], 0)


def test_a_start_readies_memory_for_the_last_prefix_alone(llama, filled, monkeypatch):
    folder, expected = filled
    for file in stored(folder):
        os.utime(file, (1, 1))
    with server(llama, folder) as llm:
        ask(llm, PROMPT[:70][::-1])
    blocks, fault_in = [], transfers.fault_in
    monkeypatch.setattr(transfers, "fault_in", lambda x: (fault_in(x), blocks.append(len(x))))
    with server(llama, folder) as llm:
        assert ask(llm)[:2] == (expected, 128)
    assert set(blocks) == {2 + transfers._SPARE_BLOCKS}


def test_its_files_are_private(filled):
    folder, _ = filled
    modes = {stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.rglob("*"))}
    assert modes == {0o700, 0o600}


def test_a_disk_that_cannot_be_written_costs_only_the_reuse(llama, filled, plugin_log):
    with server(llama, "/proc/prefixes") as llm:
        assert ask(llm)[0] == ask(llm, cache_salt="a")[0] == filled[1]
    assert any("cannot be kept in /proc/prefixes" in each for each in plugin_log.messages)


def test_a_kill_in_the_middle_of_a_write_leaves_no_entry_and_is_tidied_later(tmp_path):
    file = tmp_path / f"model-{'0' * 16}" / files.file_name("0" * 32, 0, 0)
    killed = (
        "import os, pathlib, sys; from vllm_backend_plugin.engine.disk_cache import files; "
        "files.write(pathlib.Path(sys.argv[1]), [b'a'], bytes(32), lambda: os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", killed, file], check=False).returncode == -9
    (left,) = stored(tmp_path)
    assert not file.exists()
    files.Room(tmp_path, 2**20).make([1], [True])
    assert left.exists()  # Another server may still be writing it.
    os.utime(left, (1, 1))
    files.Room(tmp_path, 2**20).make([1], [True])
    assert not left.exists()


def test_the_command_lists_and_clears_it(filled, capsys):
    folder, _ = filled
    (foreign := folder / "notes.txt").touch()
    for action, kept in ("list", 4), ("clear", 0):
        run(["cache", action, "--prefix-cache-dir", str(folder)])
        assert str(next(folder.glob("model-*"))) in capsys.readouterr().out
        assert len(stored(folder)) == kept
    assert foreign.exists()


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"prefix_cache_dir": __file__}, {}, "Name a folder"),
        ({"prefix_cache_dir": ""}, {}, "prefix_cache_dir: String should have"),
        ({"prefix_cache_gib": 1}, {}, "Name the folder too"),
        ({"prefix_cache_dir": "a", "prefix_cache_gib": 0}, {}, "greater than 0"),
        ({"prefix_cache_dir": "a"}, {"enable_prefix_caching": False}, "prefix caching is off"),
        ({"prefix_cache_dir": "a"}, {"load_format": "dummy"}, "--load-format dummy"),
    ],
)
def test_what_cannot_work_is_refused(llama, settings, options, message):
    with pytest.raises(RefusalError, match=message):
        EngineArgs(str(llama), additional_config=settings, **options).create_engine_config()
