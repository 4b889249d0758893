"""Each GGUF model that cannot be served is refused from its header, in one message."""

import json
import math
import os
import random
import re
import shutil
import struct
import tracemalloc
from contextlib import suppress
from dataclasses import replace

import gguf
import numpy as np
import pytest
from vllm.engine.arg_utils import EngineArgs

from support.engines import engine
from support.gguf_models import FIXTURES, ORIGINALS, fixture, rewritten, stored_weights
from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.model import open_model
from vllm_backend_plugin.startup.arguments import checked_config
from vllm_backend_plugin.weights.sources.gguf.config import generation_config, own_config
from vllm_backend_plugin.weights.sources.gguf.pooling import pooling_mode
from vllm_backend_plugin.weights.sources.gguf.sampling import require_vllm_sampling
from vllm_backend_plugin.weights.sources.gguf.tokenizer import write_tokenizer

Type = gguf.GGMLQuantizationType
LLAMA = fixture("llama")
WHOLE = LLAMA.read_bytes()


@pytest.fixture(scope="module", autouse=True)
def imported():
    """Imports would otherwise count as a refusal's memory."""
    checked_config(EngineArgs(str(LLAMA)))
    for name in ORIGINALS:  # Each family has a module of its own in transformers.
        own_config(open_model(fixture(name)))


def assert_refused(path, pattern, **options):
    arguments = EngineArgs(str(path), **options)
    tracemalloc.start()
    try:
        with pytest.raises(RefusalError, match=pattern) as refusal:
            checked_config(arguments)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "\n" not in str(refusal.value)
    assert peak < 2 << 20


def overwritten(folder, offset, layout, value):
    contents = bytearray(WHOLE)
    struct.pack_into(layout, contents, offset, value)
    (folder / "model.gguf").write_bytes(contents)
    return folder / "model.gguf"


def after(text):
    return WHOLE.index(text) + len(text)


@pytest.mark.parametrize("length", [6, 30, 500, 5000, len(WHOLE) // 2, len(WHOLE) - 1])
def test_a_truncated_file(tmp_path, length):
    (path := tmp_path / "model.gguf").write_bytes(WHOLE[:length])
    assert_refused(path, rf"model.gguf is cut short.* it has {length:,}\. Copy or download")


@pytest.mark.parametrize(
    "offset",
    [
        pytest.param(8, id="tensors"),
        pytest.param(16, id="settings"),
        pytest.param(24, id="a key's length"),
        pytest.param(after(b"tokenizer.ggml.tokens") + 8, id="tokens"),
        pytest.param(after(b"tokenizer.ggml.tokens") + 16, id="a token's length"),
        pytest.param(after(b"tokenizer.ggml.token_type") + 8, id="numbers"),
        pytest.param(after(b"token_embd.weight") + 12, id="rows"),
        pytest.param(after(b"token_embd.weight") + 24, id="a tensor's place"),
    ],
)
@pytest.mark.parametrize("claim", [1 << 30, 1 << 63])
def test_a_header_that_claims_more_than_the_file_holds(tmp_path, offset, claim):
    assert_refused(overwritten(tmp_path, offset, "<Q", claim), "damaged: its header.* claims")


def test_a_wrong_count_in_a_large_file_is_not_read(tmp_path):
    path = overwritten(tmp_path, 24, "<Q", 1 << 30)
    os.truncate(path, 2 << 30)  # It is sparse.
    assert_refused(path, "its header alone claims")


def test_a_missing_or_misnamed_part(tmp_path):
    first, second, third = (shutil.copy(x, tmp_path) for x in sorted(FIXTURES.glob("*-of-*")))
    os.rename(second, tmp_path / "spare")  # noqa: PTH104
    assert_refused(first, r"00002-of-00003.gguf is missing\. The model has 3 parts")
    shutil.copy(third, second)
    assert_refused(first, "00002-of-00003.gguf is part 3 of 3")
    assert_refused(shutil.copy(first, tmp_path / "whole.gguf"), "whole.gguf is part 1 of 3")


def test_what_is_no_gguf_file(tmp_path):
    assert_refused(tmp_path / "absent.gguf", r"absent.gguf is missing\. Check the path")
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(tmp_path / "pointer.gguf", "no GGUF file.*Git LFS")
    assert_refused(overwritten(tmp_path, 4, "<I", 1), "of GGUF version 1")
    assert_refused(overwritten(tmp_path, 4, ">I", 3), "big-endian")


@pytest.mark.parametrize(("number", "name"), [(Type.Q8_K, "Q8_K"), (222, "number 222")])
def test_a_type_that_we_lack(tmp_path, number, name):
    path = overwritten(tmp_path, after(b"token_embd.weight") + 20, "<I", number)
    assert_refused(path, f"stores token_embd.weight in the type {name}, for which .* no kernels")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"general.architecture": "mamba"}, "has the architecture mamba"),
        ({"general.type": "adapter"}, "is no model: its type is adapter"),
        ({"llama.block_count": 1 << 30}, "no tensor for model.layers.2"),
        ({"llama.block_count": 1}, "no place for blk.1"),
        ({"llama.embedding_length": 1 << 30}, "shape of token_embd.weight is"),
        ({"llama.feed_forward_length": 1 << 30}, "shape of blk.0.ffn_gate.weight is"),
        ({"llama.attention.head_count": 0}, "sets llama.attention.head_count to 0"),
        ({"llama.attention.head_count_kv": [2, 1]}, "head_count_kv is no single int"),
        ({"llama.context_length": None}, "llama.context_length is missing"),
        ({"llama.attention.causal": False}, "sets llama.attention.causal to False"),
        ({"llama.pooling_type": 4}, "pooling_type 4, which is a reranker's"),
        ({"llama.novelty": 3}, "sets llama.novelty to 3.*--hf-config-path"),
        ({"llama.attention.layer_norm_rms_epsilon": math.nan}, "rms_epsilon to nan, which must"),
        ({"llama.attention.layer_norm_rms_epsilon": -1.0}, "rms_epsilon to -1.0, which must"),
        ({"llama.attention.layer_norm_rms_epsilon": 0.0}, "rms_epsilon to 0.0, which must"),
        ({"llama.rope.freq_base": 0.0}, "sets llama.rope.freq_base to 0.0, which must be above 1"),
        ({"llama.rope.freq_base": math.inf}, "sets llama.rope.freq_base to inf"),
        ({"llama.attention.head_count_kv": 3}, "head_count_kv to 3, which must be a divisor"),
        ({"split.no": "0"}, "its split.no is no single int"),
        ({"general.sampling.temp": math.nan}, "sets general.sampling.temp to nan"),
        ({"general.sampling.mirostat": 2}, "mirostat to 2.*--generation-config vllm"),
        ({"general.sampling.xtc_probability": 0.5}, "xtc_probability to 0.5"),
        ({"general.sampling.sequence": "top_k;temp"}, "sequence to top_k;temp"),
        ({"tokenizer.ggml.suppress_tokens": ["a"]}, "suppress_tokens .* a list of integers"),
        ({"tokenizer.ggml.tokens": ["a"] * 403}, "it has the token 'a' twice"),
        ({"llama.rope.scaling.factor": 2.0}, "sets llama.rope.scaling.factor"),
        ({"tokenizer.ggml.model": "rwkv"}, "the tokenizer rwkv.*--tokenizer"),
        ({"tokenizer.ggml.pre": "novel"}, "the pre-tokenizer novel.*--tokenizer"),
        ({"tokenizer.ggml.merges": ["no such"]}, "its merge 'no such'"),
    ],
)
def test_settings_that_we_lack_or_that_the_tensors_contradict(tmp_path, settings, message):
    assert_refused(rewritten(LLAMA, tmp_path / "model.gguf", settings), message)


def test_a_tensor_that_is_missing_or_unknown(tmp_path):
    path = rewritten(LLAMA, tmp_path / "short.gguf", tensors={"blk.1.attn_v.weight": None})
    assert_refused(path, "no tensor for model.layers.1.self_attn.v_proj")
    expert = {"blk.0.ffn_gate.0.weight": (np.zeros((96, 32), np.float32), Type.F32)}
    path = rewritten(LLAMA, tmp_path / "early-mixtral.gguf", tensors=expert)
    assert_refused(path, "holds blk.0.ffn_gate.0.weight, which")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("glm4", {"glm4.rope.dimension_sections": [2, 1, 1, 0]}, r"sections to \[2, 1, 1, 0\]"),
        ("glm4-moe", {"glm4moe.expert_gating_func": 1}, "sets glm4moe.expert_gating_func"),
        ("glm4-moe", {"glm4moe.nextn_predict_layers": 4}, "sets glm4moe.nextn_predict_layers"),
        ("mixtral", {"llama.expert_used_count": 5}, "used_count to 5, which must be at most 4"),
        ("deepseek-v3", {"deepseek2.expert_group_count": 4}, "a divisor of the 6 experts"),
        ("gemma2", {"gemma2.attn_logit_softcapping": 0.0}, "softcapping to 0.0, which must"),
        ("gemma3", {"gemma3.rope.freq_base_swa": 0.0}, "freq_base_swa to 0.0, which must"),
        ("mistral", {"llama.rope.scaling.factor": 1e30}, "The rotary's table would have"),
        ("granite", {"granite.rope.scaling.finetuned": False}, "finetuned to False"),
        ("granite4", {"granitehybrid.ssm.state_size": 1 << 30}, "shape of blk.0.ssm_conv1d.weight"),
        ("lfm2", {"lfm2.attention.head_count_kv": [2]}, r"head_count_kv to \[2\]"),
        (
            "lfm2",
            {"lfm2.attention.head_count_kv": [2, 0, 2, 0]},
            "no tensor for .*0.self_attn.q_proj",
        ),
        ("olmo3", {"olmo2.rope.scaling.yarn_attn_factor": 0.9}, "yarn_attn_factor to 0.9"),
        ("gemma3", {"gemma3.block_count": 1 << 30}, "no tensor for model.layers.6"),
        ("qwen3.5", {"qwen35.ssm.inner_size": 1 << 30}, "shape of blk.0.ssm_conv1d.weight"),
        ("qwen3.5", {"prism.hadamard.version": 1}, "a Hadamard rotation"),
    ],
)
def test_settings_of_other_families(tmp_path, name, settings, message):
    assert_refused(rewritten(fixture(name), tmp_path / "model.gguf", settings), message)


@pytest.mark.parametrize(
    ("name", "tensor", "shape", "message"),
    [
        ("deepseek-v3", "blk.0.attn_v_b", (2, 64, 64), "attn_k_b.weight does not fit"),
        ("gemma4", "token_embd", (403, 32), "first of its two embeddings in floats"),
    ],
)
def test_tensors_that_cannot_be_joined(tmp_path, name, tensor, shape, message):
    changed = {f"{tensor}.weight": (np.zeros(shape, np.float32), Type.F32)}
    assert_refused(rewritten(fixture(name), tmp_path / "model.gguf", tensors=changed), message)


def test_a_file_that_cannot_be_read(tmp_path):
    assert_refused(tmp_path / f"{'long' * 100}.gguf", "cannot be read: File name too long")
    model = open_model(shutil.copy(LLAMA, tmp_path / "model.gguf"))
    model.path.unlink()
    with pytest.raises(RefusalError, match=r"model\.gguf cannot be read: No such file"):
        generation_config(model)


def test_tensors_that_overlap_or_are_not_finite(tmp_path):
    path = overwritten(tmp_path, after(b"blk.0.attn_q.weight") + 24, "<Q", 0)
    assert_refused(path, "damaged: .* overlaps ")
    norm = {"output_norm.weight": (np.full(32, np.nan, np.float32), Type.F32)}
    with pytest.raises(RefusalError, match=r"values of output_norm\.weight are not finite"):
        list(stored_weights(rewritten(LLAMA, tmp_path / "nan.gguf", tensors=norm)))


def read_as_a_start_does(model, folder):
    """Any file is refused, or gives configs whose numbers are all finite."""
    json.dumps([own_config(model), generation_config(model), pooling_mode(model)], allow_nan=False)
    require_vllm_sampling(model)
    write_tokenizer(model, folder)


ODD_VALUES = 0, 1, 3, -1, 2**31, 2**63, 0.0, -1.0, math.nan, math.inf, True, "x", None
ODD_VALUES += np.array([0, 1]), np.array([]), np.full(403, -1), np.full(403, np.nan)


@pytest.mark.parametrize(
    "name", [x if x == "llama" else pytest.param(x, marks=pytest.mark.slow) for x in ORIGINALS]
)
def test_no_value_of_any_setting_fails_but_by_a_refusal(tmp_path, name):
    model, refused = open_model(fixture(name)), 0
    for key in model.metadata:
        for value in ODD_VALUES:
            settings = {x: y for x, y in (model.metadata | {key: value}).items() if y is not None}
            try:
                read_as_a_start_does(replace(model, metadata=settings), tmp_path)
            except RefusalError:
                refused += 1
    assert refused > len(model.metadata) * len(ODD_VALUES) / 2


@pytest.mark.parametrize(
    "name", [x if x == "llama" else pytest.param(x, marks=pytest.mark.slow) for x in ORIGINALS]
)
def test_no_changed_byte_of_a_header_fails_but_by_a_refusal(tmp_path, name):
    parts = [shutil.copy(part, tmp_path / part.name) for part in open_model(fixture(name)).parts]
    whole, generator, served = parts[0].read_bytes(), random.Random(0), 0
    end = gguf.GGUFReader(parts[0]).data_offset
    # The vocabulary, which is most of a header, lies between the settings and the tensors.
    places = [*range(whole.index(b"tokenizer.ggml.tokens")), *range(end - 2000, end)]
    for place in generator.sample(places, 150):
        parts[0].write_bytes(whole[:place] + generator.randbytes(1) + whole[place + 1 :])
        with suppress(RefusalError):
            read_as_a_start_does(open_model(parts[0]), tmp_path)
            served += bool(list(stored_weights(parts[0])))
    assert 0 < served < 100


def test_options_that_do_not_fit(tmp_path):
    assert_refused(LLAMA, "Leave out --quantization", quantization="smoothquant")
    ORIGINALS["qwen2"].config().save_pretrained(tmp_path)
    assert_refused(LLAMA, "does not fit .* its model_type is qwen2", hf_config_path=str(tmp_path))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ((np.full((32, 18), 0xFF, np.uint8), Type.Q4_0), "scales of blk.0.attn_v.weight are not"),
    ],
)
def test_what_shows_only_as_the_model_is_built(tmp_path, tensor, message):
    path = rewritten(LLAMA, tmp_path / "model.gguf", tensors={"blk.0.attn_v.weight": tensor})
    with pytest.raises(ValueError, match=re.escape(message)), engine(path):
        pass
