"""The other ways in which the families' configs and checkpoints are written."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.engine.arg_utils import EngineArgs

from census.architectures import lay_out_as_published, tiny_config
from support.checkpoints import YARN, save_tiny, update_config
from support.engines import (
    assert_identical,
    assert_no_worse_than_plain_int8,
    engine,
    largest_error,
    quantize,
    random_prompts,
    run_scored,
    scores,
)
from support.families import FAMILIES, GROUPED_EXPERTS, LATENT
from support.plain import ChatGlm, OpenElm
from support.repacked import rounded
from support.rounding import assert_rounds_as, assert_worst_routed_token_near_plain_int8
from support.shrinking import save_random
from vllm_backend_ops.formats.grouped_rows import Layout, decode
from vllm_backend_plugin.startup.arguments import checked_config
from vllm_backend_plugin.startup.schemes import is_to_be_converted, weight_bits
from vllm_backend_plugin.weights.schemes.mxfp4 import Mxfp4Config

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10_000.0,
    "original_max_position_embeddings": 32,
    "short_factor": [1 + i / 16 for i in range(16)],
    "long_factor": [1.0 + i for i in range(16)],
}
EQUAL_SCALES = YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}


def of(model_type, **options):
    return partial(save_tiny, model_type=model_type, **options)


VARIANTS = {
    "sequential GPT-NeoX": of("gpt_neox", num_key_value_heads=4, use_parallel_residual=False),
    "residual after LayerNorm": partial(
        ChatGlm.save,
        apply_residual_connection_post_layernorm=True,
        rmsnorm=False,
        add_bias_linear=True,
    ),
    "ungated, untied OpenELM": partial(
        OpenElm.save, ffn_with_glu=False, share_input_output_layers=False
    ),
    "experts that keep their probability": partial(
        FAMILIES["Qwen3-MoE"].save, norm_topk_prob=False, decoder_sparse_step=3
    ),
    "YaRN's equal scales, by transformers": of("llama", rope_parameters=EQUAL_SCALES),
    "YaRN's equal scales, by vLLM": of("qwen3", rope_parameters=EQUAL_SCALES),
    "DeepSeek-V2, whose greedy router knows no groups": of(
        "deepseek_v2", **LATENT | GROUPED_EXPERTS | {"topk_group": 1}
    ),
    "a window that no layer has": partial(
        FAMILIES["GPT-OSS"].save, layer_types=["full_attention"] * 6
    ),
}


def fused_error(folder, oracle, log, prompts=None, **options):
    error = largest_error(scores(folder, prompts, dtype="float32", **options), oracle)
    assert "runs on the fused decoder" in log.text
    return error


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32(variant, tmp_path, plugin_log):
    assert fused_error(tmp_path, VARIANTS[variant](tmp_path), plugin_log) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture",
    [
        *(f"{x}ForCausalLM" for x in ("Afmoe", "DeepseekV2", "DeepseekV3", "Glm4Moe", "HYV3")),
        *(f"{x}ForCausalLM" for x in ("Glm4MoeLite", "Lfm2", "Lfm2Moe", "MiniMaxM2")),
        *(f"{x}ForConditionalGeneration" for x in ("Glm4v", "Glm4vMoe", "Lfm2Vl", "Qwen3VLMoe")),
    ],
)
def test_a_config_without_its_makers_extra_keys(architecture, tmp_path):
    oracle = save_random(tmp_path, architecture, tiny_config(architecture))
    lay_out_as_published(architecture, tmp_path)
    options = {"dtype": "float32", "max_model_len": 256, "language_model_only": True}
    assert largest_error(scores(tmp_path, **options), oracle) < 2e-3


def test_int8_with_the_residual_after_the_norm(tmp_path):
    oracle = VARIANTS["residual after LayerNorm"](tmp_path)
    assert_no_worse_than_plain_int8(scores(quantize(tmp_path, tmp_path / "int8")), oracle)


@pytest.mark.parametrize("model_type", ["phi3", "qwen3"])
@pytest.mark.parametrize(("max_model_len", "lengths"), [(32, [1, 20]), (256, [40, 150])])
def test_longrope_is_chosen_by_max_model_len(
    model_type, max_model_len, lengths, tmp_path, plugin_log
):
    """Transformers chooses by each prompt's length, so these are prompts on which they agree."""
    options = {"head_dim": 32, "original_max_position_embeddings": 32}
    oracle = save_tiny(tmp_path, model_type, rope_parameters=dict(LONG_ROPE), **options)
    prompts = random_prompts(lengths)
    assert fused_error(tmp_path, oracle, plugin_log, prompts, max_model_len=max_model_len) < 2e-3


def test_a_gpt_neox_with_old_keys_and_buffers(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500, "partial_rotary_factor": 0.5}
    save_tiny(tmp_path, "gpt_neox", num_key_value_heads=4, rope_parameters=rope)
    new = scores(tmp_path)

    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config |= {
        "rotary_pct": 0.5,
        "rotary_emb_base": 500,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    buffers = {
        "bias": torch.ones(1, 1, 256, 256).bool(),
        "masked_bias": torch.tensor(-torch.inf),
        "rotary_emb.inv_freq": torch.rand(8),
    }
    old = {f"gpt_neox.layers.1.attention.{name}": each for name, each in buffers.items()}
    save_file(load_file(tmp_path / "model.safetensors") | old, tmp_path / "model.safetensors")
    assert_identical(scores(tmp_path), new)
    assert scores(quantize(tmp_path, tmp_path / "int8", calibration_tokens=64))


def test_qwen3s_dense_layers_between_experts_can_stay_in_float(tmp_path):
    FAMILIES["Qwen3-MoE"].save(tmp_path, mlp_only_layers=[], decoder_sparse_step=2)
    kept = "model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"
    int8 = quantize(tmp_path, tmp_path / "int8", calibration_tokens=64, keep_float=kept)
    assert {f"{name}.weight" for name in kept} <= load_file(int8 / "model-00001.safetensors").keys()
    assert scores(int8)


def test_qwen3_experts_that_are_saved_stacked(tmp_path, plugin_log):
    oracle = FAMILIES["Qwen3-MoE"].save(tmp_path)
    assert oracle.state_dict()["model.layers.0.mlp.experts.down_proj"].ndim == 3
    save_file(oracle.state_dict(), tmp_path / "model.safetensors")
    assert fused_error(tmp_path, oracle, plugin_log) < 2e-3


@pytest.fixture
def mxfp4(tmp_path):
    """Random bytes, which transformers decodes for the oracle. Many gates pass their clamps."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    oracle = FAMILIES["GPT-OSS"].save(tmp_path, num_hidden_layers=2)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(3, blocks.shape[:-1], dtype=torch.uint8) + (
            123 if "up" in name else 118
        )
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        oracle.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, tmp_path / "model.safetensors")
    update_config(
        tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []}
    )
    return oracle


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_mxfp4_experts_stay_in_4_bits(mxfp4, ranks, tmp_path):
    oracle, prompts = mxfp4.double(), random_prompts(range(1, 9))
    oracle.set_experts_implementation("eager")
    for experts in (layer.mlp.experts for layer in oracle.model.layers):
        experts.register_forward_pre_hook(lambda _, given: (rounded(given[0]), *given[1:]))
        experts._apply_gate = lambda x, exact=experts._apply_gate: rounded(exact(x))
    options = {"dtype": "float32", "tensor_parallel_size": ranks}
    assert_rounds_as(first := scores(tmp_path, prompts, **options), oracle)
    assert_identical(scores(tmp_path, prompts, quantization="mxfp4", **options), first)


def test_mxfp4_experts_are_repacked_exactly(mxfp4, tmp_path):
    tensors = dict(Mxfp4Config().translate(load_file(tmp_path / "model.safetensors").items()))
    stacks = mxfp4.model.layers[1].mlp.experts
    gate_up, down = stacks.gate_up_proj[3].T, stacks.down_proj[3].T
    for part, expected in {"gate": gate_up[::2], "up": gate_up[1::2], "down": down}.items():
        rows = tensors[f"model.layers.1.mlp.experts.3.{part}_proj.qweight"]
        layout = Layout.of(rows[0])
        assert layout.block_bytes == 18
        assert torch.equal(decode(layout, layout.body(rows)), expected)


@pytest.mark.parametrize(
    ("flag", "converts"), [(None, False), ("smoothquant", True), ("smoothquant_w4a8", True)]
)
@pytest.mark.usefixtures("mxfp4")
def test_mxfp4_is_converted_only_on_request(flag, converts, tmp_path):
    config = checked_config(EngineArgs(str(tmp_path), quantization=flag))
    assert is_to_be_converted(config) == converts
    assert weight_bits(config) == (8 if flag == "smoothquant" else 4)


@pytest.mark.usefixtures("mxfp4")
def test_mxfp4_is_widened_for_a_flag_that_needs_floats(tmp_path):
    options = {"enable_lora": True, "enable_lora_embedding_modules": True}
    assert checked_config(EngineArgs(str(tmp_path), **options)).quant_config is None


def test_mxfp4_experts_in_int8(mxfp4, tmp_path):
    with engine(quantize(tmp_path, tmp_path / "int8", calibration_tokens=2048)) as llm:
        assert_no_worse_than_plain_int8(run_scored(llm, random_prompts()), mxfp4, torch.median)
        assert_worst_routed_token_near_plain_int8(llm, mxfp4, random_prompts([16] * 3))


@pytest.mark.usefixtures("mxfp4")
def test_mxfp4_without_its_scales(tmp_path):
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"needs both .*down_proj_blocks and"), engine(tmp_path):
        pass


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("GPT-OSS", {"swiglu_limit": 5.0}, "swiglu with alpha 1.702 and limit 5.0"),
        ("Qwen3-MoE", {"hidden_act": "relu"}, "sets hidden_act to 'relu'"),
        ("Hunyuan", {"hidden_act": "relu"}, "no fused op for the activation 'relu'"),
        ("ChatGLM2/3", {"pre_seq_len": 8}, "its config sets pre_seq_len"),
        ("ChatGLM2/3", {"rope_ratio": 16}, "chatglm2_rope_ratio"),
        ("Gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
        ("DeepSeek-V2/V3", {"rope_interleave": False}, "sets rope_interleave to False"),
        ("GraniteMoE", {"attention_bias": True}, "sets attention_bias to True"),
        ("Mixtral", {"hidden_act": "gelu"}, "sets hidden_act to 'gelu'"),
        ("MiniCPM", {"num_experts": 4}, "its config sets num_experts"),
    ],
)
def test_what_no_forward_would_get_right_is_refused(family, options, message, tmp_path):
    FAMILIES[family].save(tmp_path, **options)
    with pytest.raises(ValueError, match=message):
        EngineArgs(str(tmp_path)).create_engine_config()


@pytest.mark.slow
def test_mxfp4_is_converted_as_a_server_starts(mxfp4, tmp_path):
    scored = scores(tmp_path, quantization="smoothquant")
    assert_no_worse_than_plain_int8(scored, mxfp4, torch.median)
