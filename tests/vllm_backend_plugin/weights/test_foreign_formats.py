"""Other tools' int8 checkpoints."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import disable_quantization
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from vllm.engine.arg_utils import EngineArgs

from support.checkpoints import oracle_logprobs, save_tiny, update_config, with_plain_int8
from support.engines import (
    assert_decoding_is_replayed,
    assert_identical,
    engine,
    largest_error,
    one_step,
    quantize,
    random_prompts,
    run_scored,
    scores,
    token_kl,
)
from support.hunyuan import EXPERTS, pack_projections, save_hunyuan
from support.images import save_mllama
from support.int8_formats import rewrite_as_mlu, with_stored_int8
from support.rounding import assert_rounds_as
from vllm_backend_ops.formats.floats import WeightOnly
from vllm_backend_plugin.weights.schemes.detection import read_settings

WRITTEN_BY_LLM_COMPRESSOR = Path(__file__).parents[2] / "fixtures/compressed-tensors"
# Short, since a value that rounds the other way in float32 changes all the tokens after it.
PROMPTS = random_prompts([1, 2, 3, 4, 5, 6, 7, 8])
OPTIONS = {"dtype": "float32", "skip_tokenizer_init": True}
LINEARS = "linear", "int8_linear", "weight_only_linear", "affine_quantize", "zero_point_terms"


def served(folder, backend):
    """The scores, and how often a step calls each of LINEARS."""
    with engine(folder, **OPTIONS) as llm:
        counts = one_step(llm, backend)[1]
        assert_decoding_is_replayed(llm, backend)
        return run_scored(llm, PROMPTS), [counts[name] for name in LINEARS]


def decompressed(folder):
    """By the format's own library, since transformers misjudges the shape of packed zero points."""
    config = AutoConfig.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(config).eval()
    stored = load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_packed") for name in stored if name.endswith("_packed")]:
        shape, scales = stored[f"{name}_shape"], stored[f"{name}_scale"]
        groups = (
            unpack_from_int32(stored[f"{name}_packed"], 8, shape).float().view(*scales.shape, -1)
        )
        if (zeros := stored.get(f"{name}_zero_point")) is not None:
            groups -= unpack_from_int32(zeros, 8, scales.shape, packed_dim=0)[..., None]
        stored[name] = (groups * scales[..., None]).flatten(1)
    model.load_state_dict(stored, strict=False)
    return model


def oracle_of(folder):
    return (
        decompressed(folder)
        if "a16" in folder.name
        else AutoModelForCausalLM.from_pretrained(folder)
    )


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("w8a16", [1, 0, 8, 0, 0]),
        ("w8a16-asymmetric", [0, 0, 9, 0, 0]),
        ("w8a16-groups", [3, 0, 6, 0, 0]),
        ("w8a8-static", [3, 6, 0, 6, 0]),
        ("w8a8-static-asymmetric", [1, 8, 0, 8, 8]),
        ("w8a8-asymmetric", [1, 8, 0, 8, 8]),
    ],
)
def test_compressed_tensors(name, calls, backend):
    folder = WRITTEN_BY_LLM_COMPRESSOR / name
    (scored, made), oracle = served(folder, backend), oracle_of(folder)
    assert made == calls
    if name.startswith("w8a16"):
        assert largest_error(scored, oracle) < 2e-3
    assert_rounds_as(scored, oracle)


@pytest.mark.parametrize(("name", "calls"), [("w8a8", [1, 8, 0, 0, 0]), ("mixed", [1, 4, 4, 0, 4])])
def test_compressed_tensors_with_symmetric_tokens(name, calls, backend):
    """Its simulation has 127.5 steps a side where kernels have 127, so the two round apart."""
    folder = WRITTEN_BY_LLM_COMPRESSOR / name
    (scored, made), oracle = served(folder, backend), oracle_of(folder)
    assert made == calls
    simulated = [(tokens, oracle_logprobs(oracle, tokens)) for tokens, _ in scored]
    oracle.apply(disable_quantization)
    assert token_kl(scored, oracle).mean() < 1.5 * token_kl(simulated, oracle).mean()


def test_a_second_start_maps_the_same_weights():
    folder, starts = WRITTEN_BY_LLM_COMPRESSOR / "mixed", []
    for _ in range(2):
        with engine(folder, skip_tokenizer_init=True, dtype="bfloat16") as llm:
            starts.append(run_scored(llm, PROMPTS))
    assert_identical(*starts)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["w8a8-static-asymmetric", "w8a16-groups"])
def test_compressed_tensors_on_two_ranks(name):
    folder = WRITTEN_BY_LLM_COMPRESSOR / name
    with engine(folder, tensor_parallel_size=2, **OPTIONS) as llm:
        scored = run_scored(llm, PROMPTS)
    assert_rounds_as(scored, oracle_of(folder))


SMOOTHQUANT = {"quant_mode": "SmoothQuant", "input_quant_method": "per_token"}
STATIC = SMOOTHQUANT | {"quant_method": "smoothquant", "input_quant_method": "per_tensor"}
WEIGHT_ONLY = {"quant_mode": "WeightOnly", "bits": 8}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}


@pytest.mark.parametrize(
    ("settings", "side_file", "calls"),
    [
        (SMOOTHQUANT, True, [1, 4, 0, 0, 0]),
        (STATIC, False, [1, 4, 0, 4, 0]),
        (WEIGHT_ONLY, False, [1, 0, 4, 0, 0]),
        ({"bits": 8}, True, [1, 0, 4, 0, 0]),
    ],
    ids=["per_token", "per_tensor", "WeightOnly", "bits alone"],
)
def test_vllm_mlu(settings, side_file, calls, tmp_path, backend):
    save_tiny(tmp_path, "llama", num_hidden_layers=1, attention_bias=True)
    rewrite_as_mlu(tmp_path, settings, side_file)
    scored, made = served(tmp_path, backend)
    assert made == calls
    assert_rounds_as(scored, with_stored_int8(tmp_path))


def test_vllm_mlu_with_only_the_experts_smoothed(tmp_path):
    oracle = save_hunyuan(tmp_path, num_hidden_layers=1, **EXPERTS)
    as_written = {
        "force_use_weightonly_except_expert": True,
        "expert_weight_precision": "int8",
        "expert_activation_precision": None,
        "only_expert_per_group": True,
        "smooth_value": 0.5,
    }
    rewrite_as_mlu(tmp_path, SMOOTHQUANT | as_written)
    assert_rounds_as(scores(tmp_path, PROMPTS, **OPTIONS), with_stored_int8(tmp_path, oracle))


@pytest.mark.parametrize("settings", [STATIC, WEIGHT_ONLY], ids=["static", "weight-only"])
def test_experts_of_any_format_are_one_op_in_a_graph(settings, tmp_path, backend):
    oracle = save_hunyuan(tmp_path, num_hidden_layers=1, **EXPERTS)
    rewrite_as_mlu(tmp_path, settings)
    assert_rounds_as(served(tmp_path, backend)[0], with_stored_int8(tmp_path, oracle))


def test_experts_that_are_quantized_unlike_run_in_turn(tmp_path, plugin_log):
    oracle = save_hunyuan(tmp_path, num_hidden_layers=1, **EXPERTS)
    model = quantize(tmp_path, tmp_path / "int8", keep_float=("*.experts.1.*",))
    assert_rounds_as(scores(model, PROMPTS, **OPTIONS), with_stored_int8(model, oracle))
    assert "not all quantized alike" in plugin_log.text


def rewrite_as_w8a8(folder, ignore, left_in_float):
    """Quantizes the projections in place."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        if not re.search(left_in_float, name):
            scales = tensors[name].float().abs().amax(dim=1, keepdim=True) / 127
            tensors[name] = (tensors[name] / scales).round().to(torch.int8)
            tensors[f"{name}_scale"] = scales
    save_file(tensors, folder / "model.safetensors")
    update_config(folder, quantization_config=changed_w8a8(ignore=ignore))


@pytest.mark.parametrize(
    ("ignore", "left_in_float", "calls"),
    [
        (["lm_head"], "vision", [1, 12]),
        (["re:lm_head", r"re:model\.language_model.*down_proj"], "vision|down_proj", [4, 9]),
    ],
)
def test_mllama_in_w8a8_by_transformers_names(ignore, left_in_float, calls, tmp_path, backend):
    oracle, _ = save_mllama(tmp_path)
    rewrite_as_w8a8(tmp_path, ignore, left_in_float)
    with engine(tmp_path, dtype="float32") as llm:
        counts, scored = one_step(llm, backend)[1], run_scored(llm, PROMPTS)
    assert [counts["linear"], counts["int8_linear"]] == calls
    # The simulation rounds the same linears in the same way, and the head too. Its worst token
    # is another chance extreme of that noise, which the factor allows for.
    plain = with_plain_int8(oracle)
    simulated = [(tokens, oracle_logprobs(plain, tokens)) for tokens, _ in scored]
    assert token_kl(scored, oracle).max() < 2 * token_kl(simulated, oracle).max()


def test_an_ignore_list_that_names_packed_projections(tmp_path, backend):
    save_hunyuan(tmp_path, num_hidden_layers=2)
    pack_projections(tmp_path)
    ignore = ["lm_head", "model.layers.0.self_attn.qkv_proj", "re:.*1.mlp.gate_and_up_proj"]
    rewrite_as_w8a8(tmp_path, ignore, r"qkv_proj|1\.mlp\.gate_and_up_proj")
    with engine(tmp_path, **OPTIONS) as llm:
        counts = one_step(llm, backend)[1]
    assert [counts["linear"], counts["int8_linear"]] == [3, 6]


def changed_w8a8(**changes):
    config = json.loads((WRITTEN_BY_LLM_COMPRESSOR / "w8a8/config.json").read_text())
    settings = config["quantization_config"]
    settings["config_groups"]["group_0"]["weights"] |= changes.pop("weights", {})
    return settings | changes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            changed_w8a8(weights={"num_bits": 3}),
            "no kernels for 3-bit int weights. Serve the float",
        ),
        (changed_w8a8(weights={"type": "float", "num_bits": 4}), "4-bit float weights"),
        (changed_w8a8(weights={"strategy": "block"}), "weights with the strategy 'block'"),
        (changed_w8a8(weights={"strategy": "group", "group_size": 16}), "groups of 16 weights"),
        (changed_w8a8(weights={"twist": 3}), "twist: Extra inputs"),
        (changed_w8a8(transform_config={"config_groups": {}}), "with a transform_config"),
        (changed_w8a8(format="marlin-24"), "in the format 'marlin-24'"),
        (changed_w8a8(config_groups=None), "settings are incomplete"),
        (WEIGHT_ONLY | {"weight_precision": "int4"}, "8-bit WeightOnly with weight_precision"),
        (SMOOTHQUANT | {"weight_precision": "int4", "group_size": 128}, "precision 'int4'"),
        (SMOOTHQUANT | {"weight_precision": "fp8_e4m3"}, "weight_precision 'fp8_e4m3'"),
        ({"bits": 2}, "no kernels for 2-bit int weights"),
        ({"bits": 8, "damp_percent": 0.01}, "no kernels for its quantization"),
        (WEIGHT_ONLY | {"zero_point": True}, "WeightOnly has no setting zero_point"),
        (SMOOTHQUANT | {"expert_weight_precision": "int4"}, "expert_weight_precision 'int4'"),
        (SMOOTHQUANT | {"expert_activation_precision": "fp8"}, "expert_activation_precision 'fp8'"),
        (SMOOTHQUANT | {"hadamard_size": 32}, "SmoothQuant has no setting hadamard_size"),
        (SMOOTHQUANT | {"group_size": 48}, "groups of 48 weights"),
        (SMOOTHQUANT | {"quant_mode": "RotatedSmoothQuant", "format_version": 5}, "is 5.*Upgrade"),
        ({"quant_method": "bitsandbytes"}, "no kernels for bitsandbytes"),
        (FP8 | {"fmt": "e5m2"}, "fp8 with fmt 'e5m2'"),
        (FP8 | {"weight_block_size": [128]}, r"fp8 in blocks of \[128\]"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "scales divide the weights"),
        ({"quant_method": "gptq", "bits": 4}, "settings are incomplete.*group_size"),
        (GPTQ | {"bits": 5}, "no kernels for 5-bit int weights"),
        (GPTQ | {"dynamic": {"+:.*": {"group_size": 16}}}, "groups of 16 weights"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "is no regular expression"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ in the format 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "GPTQ with pack_dtype 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "GPTQ with rotation 'hadamard'"),
        (AWQ | {"version": "gemv"}, "AWQ with version 'gemv'"),
        (AWQ | {"bits": 8}, "AWQ with bits 8"),
        (AUTO_ROUND | {"packing_format": "auto_round:fp8"}, "packing_format 'auto_round:fp8'"),
        (AUTO_ROUND | {"backend": "auto_round:exllamav2"}, "'auto_round:exllamav2'"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "AutoRound with data_type 'mx_fp'"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 6}}}, "no kernels for 6-bit"),
        (AUTO_ROUND | {"extra_config": {"(": {"bits": 8}}}, "is no regular expression"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_scheme_that_we_lack_is_refused_before_any_worker_starts(settings, message, tmp_path):
    shutil.copytree(WRITTEN_BY_LLM_COMPRESSOR / "w8a8", tmp_path, dirs_exist_ok=True)
    update_config(tmp_path, quantization_config=settings)
    with pytest.raises(ValueError, match=f"{tmp_path}/config.json: .*{message}"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()


def test_a_newer_tools_empty_setting_changes_nothing():
    newer, known = changed_w8a8(weights={"twist": None}), changed_w8a8()
    assert read_settings(newer, "").targets == read_settings(known, "").targets


def test_weight_only_may_name_its_float_inputs_and_its_model():
    settings = WEIGHT_ONLY | {"activation_precision": "float16", "model_type": "llama"}
    assert read_settings(settings, "config.json").scheme_of("proj", False).format is WeightOnly


@pytest.mark.parametrize("pattern", ["re:.*1.mlp.gate_proj", "re:.*1.mlp.*up_proj"])
def test_an_ignore_list_that_names_part_of_a_fused_linear(pattern, tmp_path):
    shutil.copytree(WRITTEN_BY_LLM_COMPRESSOR / "w8a8", tmp_path, dirs_exist_ok=True)
    update_config(tmp_path, quantization_config=changed_w8a8(ignore=["lm_head", pattern]))
    with (
        pytest.raises(ValueError, match=r"1\.mlp\.up_proj run as one"),
        engine(tmp_path, **OPTIONS),
    ):
        pass


def test_an_ignore_list_that_names_an_int8_linear(tmp_path):
    shutil.copytree(WRITTEN_BY_LLM_COMPRESSOR / "w8a8", tmp_path, dirs_exist_ok=True)
    update_config(
        tmp_path, quantization_config=changed_w8a8(ignore=["lm_head", "re:.*1.mlp.(gate|up)_proj"])
    )
    with (
        pytest.raises(ValueError, match=r"safetensors: cannot load .*1\.mlp\.gate_proj"),
        engine(tmp_path, **OPTIONS),
    ):
        pass
