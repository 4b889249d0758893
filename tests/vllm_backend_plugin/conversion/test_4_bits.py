"""4-bit checkpoints: how they are rounded, and that an engine serves just what they hold."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from vllm.engine.arg_utils import EngineArgs

from support.checkpoints import VOCABULARY, oracle_logprobs, save_tiny, with_plain_int8
from support.engines import (
    assert_decoding_is_replayed,
    assert_identical,
    engine,
    mean_kl,
    one_step,
    quantize,
    random_prompts,
    run_scored,
    scores,
    token_kl,
)
from support.families import FAMILIES
from support.images import save_gemma3
from support.int4 import stored_weight, with_even_levels
from support.int8_formats import with_stored_int8
from support.rounding import assert_rounds_as
from vllm_backend_ops import ops
from vllm_backend_plugin.conversion import head_trial
from vllm_backend_plugin.conversion.calibration import calibrate
from vllm_backend_plugin.conversion.convert import float_engine
from vllm_backend_plugin.conversion.evaluation.scoring import model_of
from vllm_backend_plugin.conversion.feedback import feedback_of
from vllm_backend_plugin.conversion.recipe import Recipe
from vllm_backend_plugin.conversion.source import Source
from vllm_backend_plugin.conversion.transform import InputTransform
from vllm_backend_plugin.conversion.weights import layers_to_quantize

# No group of 32 divides the MLP's width, nor a rank's half of it.
SIZES = {"intermediate_size": 240, "tie_word_embeddings": True}
WEIGHTS = "model-00001.safetensors"
# A value on a half step may round either way, and move the rest of its prompt. So there are many.
SHORT_PROMPTS = random_prompts([1, 2, 3] * 12)


def store_head_too(folder):
    tensors = load_file(file := folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, file)


def scale_logits(folder, factor):
    tensors = load_file(file := folder / "model.safetensors")
    save_file(tensors | {"model.norm.weight": factor * tensors["model.norm.weight"]}, file)


def rounded(weight, inputs=()):
    transform = InputTransform(torch.ones(weight.shape[1]), 8, inputs=inputs)
    return stored_weight(transform.quantize(weight))


@pytest.mark.parametrize("width", [72, 512])
def test_every_row_is_rounded_better_than_any_one_table_could(width):
    weight = torch.randn(64, width) * torch.logspace(-6, 6, 64)[:, None]
    errors = (rounded(weight) - weight).square().sum(dim=1) / weight.square().sum(dim=1)
    assert errors.max() < 0.0095  # This is the least error of 16 fixed levels on a normal variable.


def test_a_row_of_zeros_and_a_row_with_an_outlier():
    weight = torch.randn(2, 256) * torch.tensor([[0], [1]])
    weight[1, 7] = 300
    zeros, spiked = rounded(weight) - weight
    assert zeros.abs().max() < 1e-30
    # The outlier is spread over 8 values, whose errors add up again. Each may miss by two steps.
    assert spiked.abs().max() < 2 * 300 / 63
    assert spiked[32:].square().mean() < 0.5  # The other groups, at 0.6 steps, are not wiped out.


# One block of inputs, several with a part group, and two spans.
@pytest.mark.parametrize("width", [256, 808, 2104])
def test_feedback_lessens_the_error_on_other_inputs_of_the_same_kind(width):
    weight, directions = torch.randn(64, width), torch.randn(12, width)
    seen, unseen = torch.randn(2, 1200, 12) @ directions + 0.3 * torch.randn(2, 1200, width)
    plain, fed = ((unseen @ (rounded(weight, x) - weight).T).square() for x in ((), [seen]))
    assert fed.sum() < 0.6 * plain.sum()


def test_feedback_is_what_least_squares_gives():
    """Given a later block's errors, the best offset of the first group has a closed form."""
    x = torch.randn(4000, 40) @ torch.randn(40, 576) + torch.randn(4000, 576)
    moments = x.double().T @ x.double()
    moments += 2 * moments.diagonal().mean() * torch.eye(576)
    errors = torch.randint(-127, 128, (50, 576 - 256), dtype=torch.int8)
    expected = errors.double() @ moments[256:, :32] @ moments[:32, :32].inverse()
    first_block, *_ = feedback_of([x], torch.ones(576), 1)
    actual = ops.int8_linear(errors, torch.ones(50), *first_block.from_later)[:, :32]
    assert (actual - expected).abs().max() < 0.03 * expected.abs().max()


def test_calibration_on_int8_copies_sees_nearly_the_float_models_inputs(tmp_path):
    oracle, tokens = save_tiny(tmp_path, "llama"), torch.randint(3, VOCABULARY, [200]).tolist()
    with float_engine(Source(str(tmp_path), dtype="float32"), tmp_path) as llm:
        layers, products = layers_to_quantize(model_of(llm), recipe := Recipe(bits=4)), []
        with ops.int8_linear.observed(lambda x, *_: products.append(len(x))):
            transforms = calibrate(llm, layers, [tokens], recipe, tmp_path)
    assert products == [200] * (len(layers) - 1)  # all but the head
    seen = max(transforms["lm_head.weight"].inputs, key=len)  # The sampler adds one row apart.
    expected, plain = (
        each.model(torch.tensor([tokens])).last_hidden_state[0]
        for each in (oracle, with_plain_int8(oracle))
    )
    # Random weights amplify any rounding, so the bar is a simulation's worst token.
    assert (seen - expected).norm(dim=1).max() <= (plain - expected).norm(dim=1).max()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The float model, its checkpoint in 4 bits, and an oracle with that checkpoint's weights."""
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    save_tiny(folder, "llama", attention_bias=True, **SIZES)
    scale_logits(folder, 0.2)  # so that its table passes for 4 bits
    kept = ("*.1.mlp.down_proj",)
    model = quantize(
        folder, folder / "w4", bits=4, ranks=2, keep_int8=kept, calibration_tokens=2048
    )
    return folder, model, with_stored_int8(model)


def test_it_serves_the_stored_weights_on_fused_ops_in_a_graph(llama, backend):
    _, model, oracle = llama
    with engine(model, dtype="float32") as llm:
        counts, scored = one_step(llm, backend)[1], run_scored(llm, SHORT_PROMPTS)
        assert_decoding_is_replayed(llm, backend)
    assert_rounds_as(scored, oracle)
    assert [counts[op] for op in ("int4_linear", "int8_linear", "rms_norm_quant")] == [12, 1, 6]


def test_a_tied_embedding_keeps_no_float_table(llama):
    with engine(llama[1]) as llm:
        (loaded,) = llm.apply_model(lambda model: list(model.parameters()))
    stored = [each for file in llama[1].glob("*.safetensors") for each in load_file(file).values()]
    for tensors in (stored, loaded):
        sizes = [each.numel() for each in tensors if each.is_floating_point()]
        assert max(sizes) < 2 * VOCABULARY
    assert sum(each.shape[:1] == (VOCABULARY,) and each.ndim == 2 for each in stored) == 1


@pytest.mark.slow
def test_a_source_that_stores_its_tied_table_twice_is_served_in_stages(tmp_path):
    save_tiny(tmp_path, "llama", **SIZES)
    once = scores(tmp_path, quantization="smoothquant_w4a8")
    store_head_too(tmp_path)
    twice = scores(tmp_path, quantization="smoothquant_w4a8", pipeline_parallel_size=2)
    assert_identical(twice, once)


def test_a_family_that_we_build_may_store_its_tied_table_twice(tmp_path):
    FAMILIES["RecurrentGemma"].save(tmp_path)
    once = quantize(tmp_path, tmp_path / "once", bits=4, calibration_tokens=64)
    store_head_too(tmp_path)
    twice = quantize(tmp_path, tmp_path / "twice", bits=4, calibration_tokens=64)
    assert (twice / WEIGHTS).read_bytes() == (once / WEIGHTS).read_bytes()


@pytest.mark.parametrize(("sharpness", "kept"), [(10, ()), (0.1, ("lm_head",))])
def test_a_head_keeps_8_bits_if_4_cost_too_much_or_it_is_asked_to(sharpness, kept, tmp_path):
    save_tiny(tmp_path, "llama")
    scale_logits(tmp_path, sharpness)
    model = quantize(tmp_path, tmp_path / "w4", bits=4, keep_int8=kept, calibration_tokens=256)
    assert load_file(model / WEIGHTS)["lm_head.qweight"].dtype == torch.int8
    assert (
        json.loads((model / "config.json").read_text())["quantization_config"]["format_version"]
        == 3
    )


def test_a_tied_head_is_kept_in_8_bits_by_its_own_name(tmp_path, monkeypatch):
    monkeypatch.setattr(head_trial, "_MOST_KL", torch.inf)
    save_gemma3(tmp_path)
    kept = ("language_model.lm_head",)
    model = quantize(tmp_path, tmp_path / "w4", bits=4, keep_int8=kept, calibration_tokens=256)
    stored = load_file(model / WEIGHTS)
    assert [t.dtype for n, t in stored.items() if n.endswith("embed_tokens.qweight")] == [
        torch.int8
    ]


def test_a_model_with_no_head_may_keep_its_table_in_float(tmp_path):
    FAMILIES["Gemma2"].save(tmp_path)
    model = quantize(
        tmp_path, tmp_path / "w4", bits=4, keep_float=("lm_head",), calibration_tokens=64
    )
    assert "model.embed_tokens.weight" in load_file(model / WEIGHTS)


def test_log_probabilities_do_not_depend_on_the_batch(llama, set_threads):
    with engine(llama[1], enforce_eager=True, max_num_batched_tokens=256) as llm:
        alone = [run_scored(llm, [prompt])[0] for prompt in random_prompts()]
    with engine(llama[1], max_num_batched_tokens=37) as llm:
        for threads in (1, 3):
            set_threads(threads)
            assert_identical(run_scored(llm, random_prompts()), alone)


@pytest.mark.slow
def test_on_two_workers(llama):
    folder, model, oracle = llama
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_identical(scores(model, pipeline_parallel_size=2), scores(model))
    # Each rank rounds its own inputs, so the two differ by their int8 noise. That is far less than
    # the weights' own, which a misplaced group would exceed.
    two_ranks = scores(model, tensor_parallel_size=2)
    assert token_kl(two_ranks, oracle).max() < token_kl(two_ranks, base).max() / 3
    assert mean_kl(two_ranks, oracle) < mean_kl(two_ranks, base) / 5


def test_the_flag_converts_a_float_model(llama, backend):
    with engine(llama[0], quantization="smoothquant_w4a8") as llm:
        assert one_step(llm, backend)[1]["int4_linear"] == 13


def test_the_flag_is_refused_for_an_int8_checkpoint_and_not_for_its_own(llama, tmp_path):
    int8 = quantize(llama[0], tmp_path / "int8", calibration_tokens=64)
    with pytest.raises(ValueError, match="in 8 bits already"):
        EngineArgs(str(int8), quantization="smoothquant_w4a8").create_engine_config()
    config = EngineArgs(str(llama[1]), quantization="smoothquant_w4a8").create_engine_config()
    assert config.quant_config.weight_bits == 4
    versions = (json.loads((each / "config.json").read_text()) for each in (int8, llama[1]))
    assert [each["quantization_config"]["format_version"] for each in versions] == [2, 4]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=() if each == "Qwen3-MoE" else pytest.mark.slow)
        for each in FAMILIES
    ],
)
def test_each_family(family, tmp_path, backend):
    """Its bar is the float model with each matrix rounded to 16 even levels, in groups of 32."""
    oracle = FAMILIES[family].save(tmp_path)
    with engine(quantize(tmp_path, tmp_path / "w4", bits=4, calibration_tokens=2048)) as llm:
        counts, scored = one_step(llm, backend)[1], run_scored(llm, random_prompts([8] * 24))
    assert counts["int4_linear"]
    assert counts["stacked_experts"] == counts["route"] + counts["grouped_route"]
    plain = with_even_levels(oracle)
    simulated = [(tokens, oracle_logprobs(plain, tokens)[-len(own) :]) for tokens, own in scored]
    assert mean_kl(scored, oracle) < mean_kl(simulated, oracle)
