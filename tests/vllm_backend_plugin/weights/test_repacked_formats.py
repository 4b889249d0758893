"""Other tools' checkpoints that are repacked as they load: GPTQ, AWQ, NVFP4, fp8 and the like."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration

from support.checkpoints import (
    oracle_logprobs,
    save_tiny,
    save_tokenizer,
    update_config,
    with_plain_int8,
)
from support.engines import (
    assert_decoding_is_replayed,
    assert_identical,
    engine,
    largest_error,
    one_step,
    random_prompts,
    run_scored,
    scores,
    token_kl,
)
from support.families import FAMILIES
from support.hunyuan import EXPERTS, pack_projections, save_hunyuan
from support.int8_formats import StoredLinear
from support.repacked import (
    FIXTURES,
    digests_of,
    oracle_of,
    repacked_weights,
    rounding_linear,
    settings_of,
)
from support.rounding import assert_rounds_as
from vllm_backend_ops.formats.grouped_rows import HEADER_BYTES
from vllm_backend_plugin import cli
from vllm_backend_plugin.startup.arguments import checked_config
from vllm_backend_plugin.weights.schemes.detection import read_settings

# Short, since a value that rounds the other way in float32 changes all the tokens after it.
PROMPTS = random_prompts(range(1, 9))
OPTIONS = {"dtype": "float32", "skip_tokenizer_init": True}
NAMES = sorted(folder.name for folder in FIXTURES.iterdir())
DOWN = "model.layers.0.mlp.down_proj"
LINEAR = re.compile(r"layers\.\d+\.(?!.*(\.gate|expert_gate|\.wg|router|conv_1d)\.).*\.weight$")
slow = pytest.mark.slow


def copy_of(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


def change_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("name", NAMES)
def test_weights_equal_those_of_the_formats_own_library(name):
    digests = digests_of(FIXTURES / name, repacked_weights(FIXTURES / name))
    assert digests == json.loads((FIXTURES / name / "digests.json").read_text())
    assert len(digests) >= 4


def test_nvfp4_equals_compressed_tensors_float32_but_for_dividing_by_the_scale():
    """It divides by the tensor's scale, and we multiply by the reciprocal, as llama.cpp does."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    stored = load_file((folder := FIXTURES / "nvfp4-experts") / "model.safetensors")
    scheme = QuantizationArgs(**settings_of(folder)["config_groups"]["group_0"]["weights"])
    for module, weight in repacked_weights(folder).items():
        packed, scale, whole = (
            stored[f"{module}.weight_{part}"] for part in ("packed", "scale", "global_scale")
        )
        values = unpack_fp4_from_uint8(packed, *weight.shape, dtype=torch.float32)
        expected = dequantize(
            values, scale.float(), None, scheme, torch.float32, global_scale=whole
        )
        torch.testing.assert_close(weight, expected, rtol=5 * 2**-24, atol=0)  # five roundings


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("awq", [1, 4, 0, 0]),
        ("gptq-asymmetric", [1, 4, 0, 0]),
        ("gptq-dynamic-head", [1, 4, 0, 0]),
        ("gptq-reordered-experts", [2, 2, 0, 1]),
        ("w4a16-experts", [2, 2, 0, 1]),
        ("w4a16-reordered", [1, 4, 0, 0]),
        ("w4a8", [1, 4, 0, 0]),
        ("fp8-tensor", [1, 0, 4, 0]),
        ("fp8-channel-experts", [2, 0, 2, 1]),
        ("fp8-block", [1, 0, 4, 0]),
        ("auto-round-gptq-by-layer", [1, 4, 0, 0]),
        ("modelopt-mixed-experts", [2, 0, 2, 1]),
        pytest.param("auto-round-awq", [1, 4, 0, 0], marks=slow),
        pytest.param("auto-round-own-experts", [2, 2, 0, 1], marks=slow),
        pytest.param("modelopt-nvfp4", [1, 4, 0, 0], marks=slow),
        pytest.param("nvfp4-experts", [2, 2, 0, 1], marks=slow),
        pytest.param("gptq-v2-8-bits", [1, 4, 0, 0], marks=slow),
        pytest.param("w4a16-asymmetric", [1, 4, 0, 0], marks=slow),
    ],
)
def test_it_is_served_as_stored(name, calls, backend):
    with engine(FIXTURES / name, **OPTIONS) as llm:
        counts, scored = one_step(llm, backend)[1], run_scored(llm, PROMPTS)
        assert_decoding_is_replayed(llm, backend)
        assert_identical(run_scored(llm, PROMPTS[-1:]), scored[-1:])
    ops = "linear", "group_scaled_linear", "fp8_linear", "stacked_experts"
    assert [counts[op] for op in ops] == calls
    assert_rounds_as(scored, oracle_of(FIXTURES / name))


@slow
@pytest.mark.parametrize("name", NAMES)
def test_on_two_ranks(name):
    scored = scores(FIXTURES / name, PROMPTS, tensor_parallel_size=2, **OPTIONS)
    assert_rounds_as(scored, oracle_of(FIXTURES / name, ranks=2))


@pytest.mark.parametrize(
    "name",
    [
        "w4a16-reordered",
        *(pytest.param(x, marks=slow) for x in ("fp8-block", "auto-round-gptq-by-layer")),
        *(pytest.param(x, marks=slow) for x in ("modelopt-nvfp4", "nvfp4-experts")),
    ],
)
def test_a_linear_in_several_files_and_a_start_that_maps_it(name, tmp_path):
    folder = copy_of(name, tmp_path)
    tensors = sorted(load_file(folder / "model.safetensors").items(), reverse=True)
    (folder / "model.safetensors").unlink()
    for index in range(3):
        save_file(dict(tensors[index::3]), folder / f"part-{index}.safetensors")
    first, second = (scores(folder, PROMPTS, **OPTIONS) for _ in range(2))
    assert_rounds_as(first, oracle_of(FIXTURES / name))
    assert_identical(first, second)


def test_gptq_as_autogptq_wrote_it(tmp_path):
    """Its settings are in the side file alone, with no method. Every linear has a bias."""
    folder = copy_of("gptq-reordered-experts", tmp_path)
    update_config(folder, quantization_config=None)
    settings = {"bits": 4, "group_size": 32, "desc_act": True, "damp_percent": 0.01, "sym": True}
    (folder / "quantize_config.json").write_text(json.dumps(settings))

    def add_biases(tensors):
        for name in [name for name in tensors if name.endswith(".scales")]:
            tensors[name.replace(".scales", ".bias")] = torch.zeros_like(tensors[name][0])

    change_tensors(folder, add_biases)
    scored = scores(folder, PROMPTS, quantization="gptq", **OPTIONS)
    assert_rounds_as(scored, oracle_of(FIXTURES / folder.name))


@pytest.mark.parametrize(
    "settings",
    [{"weight_block_size": None}, {"weight_block_size": (32, 64), "scale_fmt": "ue8m0"}],
    ids=["tensor", "blocks"],
)
def test_fp8_by_transformers_own_conversion(settings, tmp_path):
    """The settings do not say that one linear stays in float, but the tensors do."""
    oracle = save_tiny(tmp_path, "llama", num_hidden_layers=1)
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))

    def quantize(tensors):
        for name in [n for n in tensors if n.endswith("_proj.weight") and "o_proj" not in n]:
            tensors |= Fp8Quantize(quantizer).convert({name: tensors[name]})
            stored = tensors[name], tensors[f"{name}_scale_inv"], torch.float32
            oracle.get_parameter(name).data = Fp8Dequantize(quantizer)._dequantize_one(*stored)
            tensors[name.replace(".weight", ".input_scale")] = torch.rand(())

    change_tensors(tmp_path, quantize)
    update_config(tmp_path, quantization_config=quantizer.quantization_config.to_dict())
    assert largest_error(scores(tmp_path, PROMPTS, quantization="fp8", **OPTIONS), oracle) < 2e-3


def in_reordered_gptq(weight):
    outputs, inputs = weight.shape
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    groups = order // 32
    peaks = torch.zeros(outputs, int(groups.max()) + 1).index_reduce(
        1, groups, weight.abs(), "amax"
    )
    scales = (peaks / 7).half()
    codes = (weight / scales[:, groups]).round().int() + 8
    words = sum(codes[:, index::8] << 4 * index for index in range(8))
    zeros = torch.full((scales.shape[1], -(-outputs // 8)), 0x77777777, dtype=torch.int32)
    stored = {"qweight": words.T, "scales": scales.T, "qzeros": zeros, "g_idx": groups.int()}
    return stored, (codes - 8) * scales[:, groups].float()


def in_fp8_blocks(weight):
    outputs, inputs = weight.shape
    scales = torch.rand(-(-outputs // 16), -(-inputs // 48)) / 100 + 0.01
    each = scales[torch.arange(outputs) // 16][:, torch.arange(inputs) // 48]
    values = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": scales}, values.float() * each


REORDERED_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 48]}


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_repacked_rows(family, tmp_path):
    """Families split, join and reorder rows as they load. Their float models have other tests."""
    (plain := tmp_path / "float").mkdir()
    oracle = FAMILIES[family].save(plain)
    is_dense = not any(".experts." in name for name in load_file(plain / "model.safetensors"))
    # Rounded inputs would send a few tokens to other experts.
    quantize, settings = (
        (in_reordered_gptq, REORDERED_GPTQ) if is_dense else (in_fp8_blocks, FP8_BLOCKS)
    )
    folder, floats = shutil.copytree(plain, tmp_path / "quantized"), {}

    def rewrite(tensors):
        for name in [n for n, t in tensors.items() if t.ndim == 2 and LINEAR.search(n)]:
            stored, floats[name] = quantize(tensors.pop(name).float())
            tensors |= {name.replace(".weight", f".{part}"): t for part, t in stored.items()}

    change_tensors(folder, rewrite)
    change_tensors(plain, lambda tensors: tensors.update(floats))
    update_config(folder, quantization_config=settings)
    prompts = random_prompts([30])
    with engine(plain, **OPTIONS) as llm:
        ((tokens, expected),) = run_scored(llm, prompts, new_tokens=1)
    with engine(folder, **OPTIONS) as llm:
        ((_, actual),) = run_scored(llm, prompts, new_tokens=1)
    assert len(floats) >= 12
    worst = (expected.exp() * (expected - actual)).sum(dim=1).max()
    if is_dense:  # Each worst token is a chance extreme of rounding noise, and KL is a square.
        simulated = [(tokens, oracle_logprobs(with_plain_int8(oracle), tokens))]
        assert worst < 4 * token_kl(simulated, oracle).max()
    else:
        assert worst < 1e-5


def save_gemma4_with_keys_as_values(folder):
    options = {"attention_k_eq_v": True, "num_kv_shared_layers": 0, "num_global_key_value_heads": 2}
    FAMILIES["Gemma4"].save(folder, **options)


def save_granite_with_stacks(folder):
    FAMILIES["GraniteMoE"].save(folder)
    assert any("output_linear" in name for name in load_file(folder / "model.safetensors"))


@pytest.mark.parametrize(
    ("save", "quantized"),
    [(save_gemma4_with_keys_as_values, "mlp.down_proj"), (save_granite_with_stacks, "o_proj")],
)
def test_what_a_tool_has_left_in_float_stays_so(save, quantized, tmp_path):
    (plain := tmp_path / "float").mkdir()
    save(plain)
    folder, floats = shutil.copytree(plain, tmp_path / "quantized"), {}

    def rewrite(tensors):
        for name in [each for each in tensors if each.endswith(f"{quantized}.weight")]:
            stored, floats[name] = in_fp8_blocks(tensors.pop(name).float())
            tensors |= {name.replace(".weight", f".{part}"): t for part, t in stored.items()}

    change_tensors(folder, rewrite)
    change_tensors(plain, lambda tensors: tensors.update(floats))
    update_config(folder, quantization_config=FP8_BLOCKS)
    ((_, actual),), ((_, expected),) = (scores(e, PROMPTS[-1:], **OPTIONS) for e in (folder, plain))
    assert floats
    assert (actual - expected).abs().max() < 2e-3


def test_float_stacks_are_known_by_the_names_that_vllm_gives_them():
    config = read_settings(FP8_BLOCKS, "config.json")
    stack = {"shape": [4, 8, 8], "dtype": "BF16"}
    config.examine({"model.language_model.layers.0.mlp.experts.down_proj": stack})
    config.apply_vllm_mapper(Qwen3VLForConditionalGeneration.hf_to_vllm_mapper)
    first, second = (f"language_model.model.layers.{i}.mlp.experts.0.down_proj" for i in (0, 1))
    assert config.layer_scheme(None, first) is None
    assert config.layer_scheme(None, second) is not None


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("layers.0.attention.wq.weight", [8, 8], "Mistral's own layout"),
        ("model.layers.0.block_sparse_moe.output_linear.weight", [4, 8, 8], "stacked in one"),
        ("model.layers.0.mlp.experts.down_proj", [4, 8, 8], "stacked in one"),
    ],
)
def test_layouts_that_only_floats_can_have_are_refused_by_name(name, shape, message):
    with pytest.raises(ValueError, match=message):
        read_settings(FP8_BLOCKS, "config.json").examine(
            {name: {"shape": shape, "dtype": "F8_E4M3"}}
        )


def rewrite_in_mlu_groups(folder, oracle, settings):
    """Quantizes a checkpoint and its oracle in place, by the format's description."""
    bits, inputs, factors = settings.get("bits", 8), settings.get("input_quant_method"), {}

    def quantize(tensors):
        for module in [n.removesuffix(".weight") for n in tensors if n.endswith("_proj.weight")]:
            weight = tensors.pop(f"{module}.weight").float()
            outputs, width = weight.shape
            in_groups = ".experts." in module or not settings.get("only_expert_per_group")
            size = settings.get("group_size", width) if in_groups else width
            smooth = factors.setdefault(width, 2.0 ** torch.randint(-1, 2, [width]))
            groups = (weight / smooth if inputs else weight).view(outputs, -1, size)
            scales = (groups.abs().amax(dim=2, keepdim=True) / (2 ** (bits - 1) - 1.4)).half()
            values = (groups / scales).round()
            q = values.flatten(1).to(torch.int8)
            own = {"qweight": q if bits == 8 else q[:, 1::2] << 4 | q[:, ::2] & 15}
            own["per_channel_scale" if inputs else "scales"] = scales.squeeze()
            own |= {"smooth" if inputs == "per_token" else "scale_to_int": smooth} if inputs else {}
            tensors |= {f"{module}.{part}": each.clone() for part, each in own.items()}
            linear = rounding_linear((values * scales).flatten(1), smooth=smooth if inputs else 1)
            oracle.set_submodule(module, linear if in_groups else StoredLinear(own))

    change_tensors(folder, quantize)
    update_config(folder, quantization_config=settings)


GROUPED = {"quant_mode": "SmoothQuant", "input_quant_method": "per_token", "group_size": 32}


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({"quant_mode": "WeightOnly", "bits": 4}, 1),
        (GROUPED | {"only_expert_per_group": True}, 1),
        pytest.param(GROUPED | {"input_quant_method": "per_tensor"}, 1, marks=slow),
        pytest.param({"quant_mode": "WeightOnly", "bits": 8, "group_size": 32}, 1, marks=slow),
        pytest.param(GROUPED, 2, marks=slow),
    ],
    ids=["4 bits", "experts in groups", "static", "WeightOnly in groups", "two ranks"],
)
def test_vllm_mlu_in_groups_and_in_4_bits(settings, ranks, tmp_path):
    oracle = save_hunyuan(tmp_path, num_hidden_layers=1, **EXPERTS)
    rewrite_in_mlu_groups(tmp_path, oracle, settings)
    if settings.get("bits") == 4:
        pack_projections(tmp_path)
    assert_rounds_as(scores(tmp_path, PROMPTS, tensor_parallel_size=ranks, **OPTIONS), oracle)


@pytest.mark.parametrize(
    ("name", "flag", "bits"),
    [
        ("gptq-asymmetric", "gptq_marlin", 4),
        ("gptq-v2-8-bits", "gptq", 8),
        ("awq", "awq", 4),
        ("awq", "awq_marlin", 4),
        ("w4a8", "compressed-tensors", 4),
        ("fp8-block", "compressed-tensors", 8),
        ("auto-round-awq", "auto-round", 4),
        ("modelopt-nvfp4", "modelopt_fp4", 4),
        ("modelopt-mixed-experts", "modelopt", 4),
    ],
)
def test_a_flag_that_matches(name, flag, bits):
    config = checked_config(EngineArgs(str(FIXTURES / name), quantization=flag, **OPTIONS))
    assert config.quant_config.weight_bits == bits


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "modelopt-mixed-experts"])
def test_modelopts_settings_may_be_in_its_side_file_alone(name, tmp_path):
    update_config(folder := copy_of(name, tmp_path), quantization_config=None)
    config = checked_config(EngineArgs(str(folder), **OPTIONS)).quant_config
    expected = read_settings(settings_of(FIXTURES / name), "")
    for module in repacked_weights(FIXTURES / name):
        assert config.storage_of(module) == expected.storage_of(module) is not None


def test_doctor_counts_nvfp4s_rows(tmp_path, capsys):
    save_tokenizer(folder := copy_of("modelopt-nvfp4", tmp_path))
    stored = load_file(folder / "model.safetensors")
    held = sum(
        each[:, HEADER_BYTES:].numel() if name.endswith("qweight") else each.nbytes
        for name, each in read_settings(settings_of(folder), "").translate(stored.items())
    )
    single_scales = sum(2 for each in stored.values() if each.numel() == 1)
    assert doctors_facts(folder, capsys)["weight_bytes"] == held + single_scales


def doctors_facts(folder, capsys):
    assert cli.run(["doctor", "--json", str(folder)]) == 0
    printed = capsys.readouterr().out
    return json.loads(printed[printed.index("{\n") :])["model"]


def test_a_flag_that_does_not_match():
    with pytest.raises(ValueError, match=r"config\.json: .* not by gptq\. Leave out"):
        checked_config(EngineArgs(str(FIXTURES / "awq"), quantization="gptq", **OPTIONS))


@pytest.mark.parametrize(("name", "bits"), [("gptq-asymmetric", 4), ("w4a8", 4), ("fp8-tensor", 8)])
def test_doctor_counts_the_weights_as_they_are_held(name, bits, tmp_path, capsys):
    folder = copy_of(name, tmp_path)
    save_tokenizer(folder)
    facts = doctors_facts(folder, capsys)
    stored = load_file(folder / "model.safetensors").values()
    # W4A8 stores each 4-bit value in an int8.
    held = sum(each.nbytes // (2 if each.dtype == torch.int8 else 1) for each in stored)
    assert (facts["weight_bits"], facts["weight_bytes"]) == (bits, held)


def damage(part, change):
    def apply(tensors):
        tensors[f"{DOWN}.{part}"] = change(tensors[f"{DOWN}.{part}"])

    return apply


def remove(prefix):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


def scale_inputs(tensors):
    tensors[f"{DOWN}.pre_quant_scale"] = torch.ones(192)


def quantize_router(tensors):
    tensors["model.layers.0.mlp.gate.weight_scale"] = torch.ones(3, 1)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq-asymmetric", remove(f"{DOWN}.qzeros"), "down_proj has no tensor for qzeros"),
        ("w4a16-reordered", remove(f"{DOWN}.weight_g_idx"), "no tensor for weight_g_idx"),
        ("fp8-tensor", remove("model.layers.0.self_attn.k_proj.weight_scale"), "k_proj has no"),
        ("fp8-channel-experts", quantize_router, r"router model\.layers\.0\.mlp\.gate is quant"),
        ("modelopt-nvfp4", remove(f"{DOWN}.weight_scale_2"), "no tensor for weight_scale_2"),
        ("modelopt-nvfp4", scale_inputs, "ModelOpt's scaled inputs"),
    ],
    ids=["zeros", "order", "scale", "router", "tensor scale", "scaled inputs"],
)
def test_what_the_headers_give_away_is_refused_early(name, change, message, tmp_path):
    change_tensors(folder := copy_of(name, tmp_path), change)
    with pytest.raises(ValueError, match=f"{folder}: .*{message}"):
        EngineArgs(str(folder), **OPTIONS).create_engine_config()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "gptq-asymmetric",
            damage("scales", lambda t: t[:2]),
            r"scales come to \[64, 2\].*\[64, 3\]",
        ),
        ("gptq-asymmetric", damage("scales", lambda t: t / 0), "scales is not finite"),
        ("gptq-asymmetric", damage("scales", torch.Tensor.int), "scales have the type torch.int32"),
        ("gptq-asymmetric", damage("qzeros", lambda t: t[:, :4]), "zero points come to"),
        ("gptq-asymmetric", damage("g_idx", lambda t: t.flip(0)), "reordered, but the config says"),
        ("gptq-v2-8-bits", damage("g_idx", torch.zeros_like), "do not have the size"),
        ("gptq-v2-8-bits", damage("g_idx", lambda t: t.sort()[0][:80]), "group indices come to"),
        ("awq", damage("qweight", torch.Tensor.short), "qweight is torch.int16"),
        ("w4a8", damage("weight", lambda t: t * 3), "not 4-bit integers"),
        ("w4a16-asymmetric", damage("weight_shape", lambda t: t << 20), "words come to"),
        ("modelopt-nvfp4", damage("weight_scale", lambda t: t[:, :3]), "weights come to"),
        ("modelopt-nvfp4", damage("weight_scale", torch.Tensor.half), "is torch.float16"),
        ("modelopt-nvfp4", damage("weight_scale_2", lambda t: t / 0), "scales is not finite"),
        ("modelopt-nvfp4", damage("weight_scale_2", lambda t: t.repeat(2)), "not a single number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_that_do_not_fit_each_other(name, change, message, tmp_path):
    change_tensors(folder := copy_of(name, tmp_path), change)
    with pytest.raises(ValueError, match=message):
        repacked_weights(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", damage("scales", lambda t: t / 0), r"safetensors: cannot load .*down_proj\.scales"),
        ("awq", remove(DOWN), r"down_proj\.qweight is missing"),
        ("gptq-asymmetric", remove("model.layers.0.self_attn.k_proj"), "qkv_proj"),
        ("fp8-tensor", remove("model.layers.0.self_attn.k_proj"), "qkv_proj"),
        ("fp8-tensor", damage("weight", lambda t: t.to(torch.float8_e5m2)), "float8_e5m2"),
        ("fp8-block", damage("weight_scale", lambda t: t[:, :1]), "Its shape is"),
    ],
    ids=["scales", "linear", "projection", "fp8 projection", "e5m2", "blocks"],
)
def test_damage_is_named_as_it_loads(name, change, message, tmp_path):
    change_tensors(folder := copy_of(name, tmp_path), change)
    with pytest.raises(ValueError, match=message), engine(folder, **OPTIONS):
        pass
