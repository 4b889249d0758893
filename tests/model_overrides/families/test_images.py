"""The families that see images, against transformers, in batches where some requests have none."""

import json
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import VLLMValidationError

from support import images
from support.checkpoints import update_config, with_plain_int8
from support.engines import as_tensor, counted_ops, engine, generate, one_step, quantize
from support.images import KINDS, picture
from support.speech import RATE, SOUND
from vllm_backend_models.batch import Batch
from vllm_backend_models.mixers.rotary import AxisAngles
from vllm_backend_plugin.conversion import tower_trial

shows, slow = pytest.mark.shows, pytest.mark.slow
SAVE, MARK = ({name: each[part] for name, each in KINDS.items()} for part in range(2))
FUSED = [name for name in KINDS if name != "LLaVA"]
each_family = pytest.mark.parametrize("family", FUSED)
NEW_TOKENS = 24
# A step must take the largest of Gemma4's images or videos whole.
OPTIONS = defaultdict(dict)
OPTIONS["Gemma4 with images"] = {"max_num_batched_tokens": 96, "limit_mm_per_prompt": {"video": 0}}


def requests(family):
    mark = MARK[family]
    return [
        (f"{mark}<s>What is this?", picture(84, 140)),
        ("<s>No picture here.", None),
        (f"<s>A header, and then {mark}the question?", picture(112, 40)),
        ("<s>x", None),
        (f"{mark}\n<s>And this?", picture(40, 41)),
    ]


def served(llm, family):
    prompts = [
        {"prompt": text} | ({"multi_modal_data": {"image": image}} if image else {})
        for text, image in requests(family)
    ]
    scoring = {"logprobs": -1, "detokenize": False, "ignore_eos": True, "temperature": 0}
    # Qwen2-VL would take a generated image token for one more image.
    params = SamplingParams(max_tokens=NEW_TOKENS, allowed_token_ids=list(range(259)), **scoring)
    outputs = [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]
    return [list(each.token_ids) for each in outputs], torch.cat(
        [as_tensor(o.logprobs) for o in outputs]
    )


@torch.no_grad()
def expected(model, processor, family, answers):
    rows = []
    for (text, image), answer in zip(requests(family), answers, strict=True):
        inputs = processor(text=text, images=image, return_tensors="pt")
        length, extra = inputs["input_ids"].shape[1], torch.tensor([answer[:-1]])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], extra], dim=1)
        masks = "attention_mask", "cross_attention_mask", "mm_token_type_ids", "token_type_ids"
        for name in inputs.keys() & masks:
            inputs[name] = inputs[name][:, [*range(length), *[length - 1] * extra.shape[1]]]
        model.model.rope_deltas = None  # which Qwen2-VL keeps from the last request
        rows.append(model(**inputs, use_cache=False).logits[0, length - 1 :].log_softmax(dim=-1))
    return torch.cat(rows)


def largest_error(llm, family, oracle):
    answers, logprobs = served(llm, family)
    return (logprobs - expected(*oracle, family, answers)).abs().max()


@shows("Float")
@each_family
def test_float32(family, tmp_path, backend):
    oracle = SAVE[family](tmp_path)
    with engine(tmp_path, dtype="float32", **OPTIONS[family]) as llm:
        for _ in range(2):  # the second time, from vLLM's caches and our graphs
            assert largest_error(llm, family, oracle) < 2e-3
        assert one_step(llm, backend)[0].count("decoder_layer_forward_base") == 3
        with counted_ops(backend) as counts:
            image = {"image": picture(57, 57)}
            llm.generate(
                {"prompt": MARK[family], "multi_modal_data": image}, SamplingParams(max_tokens=1)
            )
    in_all = {"Mllama": 2 * 4 + 5, "Qwen3.5 with images": 2 + 1}.get(family, 2 + 3)
    assert counts["paged_attention"] + counts["span_attention"] == in_all
    if family not in ("Mllama", "Gemma3 with images"):  # Only a fused encoder rotates by this op.
        assert counts["rotary_cache_write"] == in_all


def test_a_small_gemma4_sees_and_hears(tmp_path):
    model, processor = images.save_gemma4(tmp_path, small=True)
    text, sounds = "<s>Is <|audio|> the same as <|audio|>?", [SOUND[:20_000], SOUND[-47_001:]]
    with engine(tmp_path, dtype="float32") as llm:
        assert largest_error(llm, "Gemma4 with images", (model, processor)) < 2e-3
        prompt = {"prompt": text, "multi_modal_data": {"audio": [(each, RATE) for each in sounds]}}
        (result,) = generate(llm, [prompt], max_tokens=1, logprobs=-1, detokenize=False)
        too_long = {"prompt": "<|audio|>", "multi_modal_data": {"audio": SOUND[: 4 * RATE]}}
        with pytest.raises(VLLMValidationError, match="hears only 3 s at a time"):
            generate(llm, [too_long])
    inputs = processor(text=text, audio=sounds, return_tensors="pt")
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    with torch.no_grad():
        logprobs = model(**inputs).logits[0, -1:].log_softmax(dim=-1)
    assert (as_tensor(result.outputs[0].logprobs) - logprobs).abs().max() < 2e-3


@slow
def test_qwen3_vl_with_experts(tmp_path, backend):
    oracle = images.save_qwen3_vl_moe(tmp_path)
    with engine(tmp_path, dtype="float32") as llm:
        assert largest_error(llm, "Qwen3-VL", oracle) < 2e-3
        assert one_step(llm, backend)[0].count("decoder_layer_forward_base") == 3
    with engine(
        quantize(tmp_path, tmp_path / "int8", calibration_tokens=2048), dtype="float32"
    ) as llm:
        assert_beats_plain_int8(llm, "Qwen3-VL", *oracle)


def test_a_model_that_no_family_describes(tmp_path):
    oracle = SAVE["LLaVA"](tmp_path)
    with engine(tmp_path, dtype="float32") as llm:
        refused = {"prompt": MARK["LLaVA"], "multi_modal_data": {"image": requests("LLaVA")[0][1]}}
        with pytest.raises(VLLMValidationError, match="allowed_token_ids"):
            generate(llm, [refused], allowed_token_ids=[10**6])  # Its image is asked for again.
        assert largest_error(llm, "LLaVA", oracle) < 2e-3
    with engine(quantize(tmp_path, tmp_path / "int8", calibration_tokens=2048)) as llm:
        assert_beats_plain_int8(llm, "LLaVA", *oracle)


@pytest.mark.parametrize("family", ["Qwen2-VL", "Mllama"])
def test_after_a_preemption(family, tmp_path):
    oracle = SAVE[family](tmp_path)
    blocks = {"Qwen2-VL": 8, "Mllama": 14}[family]
    memory = {"num_gpu_blocks_override": blocks, "block_size": 16, "max_model_len": 64}
    with engine(tmp_path, dtype="float32", disable_log_stats=False, **memory) as llm:
        assert largest_error(llm, family, oracle) < 2e-3
        assert {m.name: m for m in llm.get_metrics()}["vllm:num_preemptions"].value > 0


def assert_beats_plain_int8(llm, family, model, processor):
    answers, logprobs = served(llm, family)
    exact = expected(model, processor, family, answers)
    plain = expected(with_plain_int8(model), processor, family, answers)
    ours, theirs = ((exact.exp() * (exact - each)).sum(dim=-1).mean() for each in (logprobs, plain))
    assert ours <= theirs


@shows("Int8")
@pytest.mark.parametrize("family", [*FUSED[:2], *(pytest.param(x, marks=slow) for x in FUSED[2:])])
def test_int8(family, tmp_path, backend):
    oracle = SAVE[family](tmp_path)
    folder = quantize(tmp_path, tmp_path / "int8", calibration_tokens=2048)
    with engine(folder, dtype="float32", **OPTIONS[family]) as llm:
        assert_beats_plain_int8(llm, family, *oracle)
        fused_norms = 4 if family == "Qwen3.5 with images" else 6
        assert one_step(llm, backend)[1]["rms_norm_quant"] == fused_norms


@pytest.mark.parametrize(
    ("bits", "holds"),
    [(8, True), pytest.param(4, True, marks=slow), pytest.param(8, False, marks=slow)],
)
def test_an_encoder_is_int8_if_its_accuracy_holds(bits, holds, tmp_path, backend, monkeypatch):
    if not holds:
        monkeypatch.setattr(tower_trial, "LEAST_COSINE", 1.0)
    images.save_gemma3(tmp_path)
    folder = quantize(tmp_path, tmp_path / "out", calibration_tokens=1024, bits=bits)
    prompt = {"prompt": MARK["Gemma3 with images"], "multi_modal_data": {"image": picture(57, 57)}}
    with engine(folder) as llm, counted_ops(backend) as counts:
        llm.generate(prompt, SamplingParams(max_tokens=1))
    # Only the encoder has layer norms. vLLM keeps MLPs of this width in float.
    assert counts["layer_norm_quant"] == (2 if holds else 0)


_GEMMA4 = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 192}


@slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        # The heads and Qwen's MLPs have their published sizes, which no usual block divides.
        ("Qwen2.5-VL", {"hidden_size": 160, "intermediate_size": 3420}),
        ("Qwen3-VL", {"hidden_size": 144, "intermediate_size": 4304}),
        ("Mistral 3", {"hidden_size": 128}),
        ("Gemma4 with images", _GEMMA4),
        ("Gemma4 with images", _GEMMA4 | {"small": True}),
    ],
)
def test_an_encoder_of_any_size_of_image_in_int8(family, sizes, tmp_path):
    oracle = SAVE[family](tmp_path, **sizes)
    folder = quantize(tmp_path, tmp_path / "int8", calibration_tokens=2048)
    tensors = load_file(next(folder.glob("*.safetensors")))
    rounded = [name for name, each in tensors.items() if "vis" in name and each.dtype == torch.int8]
    assert len(rounded) == 2 * {"Qwen2.5-VL": 5, "Qwen3-VL": 4}.get(family, 7)
    with engine(folder, dtype="float32", **OPTIONS[family]) as llm:
        assert_beats_plain_int8(llm, family, *oracle)


@slow
@pytest.mark.parametrize(
    ("family", "split"),
    [
        *(
            pytest.param(x, "pipeline_parallel_size", marks=shows("PP"))
            for x in FUSED
            if x != "Mllama"
        ),
        *(pytest.param(family, "tensor_parallel_size", marks=shows("TP")) for family in FUSED),
    ],
)
def test_on_two_workers(family, split, tmp_path, monkeypatch):
    if "Gemma" in family:  # In the last layer alone, it matters not what an image's tokens see.
        monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1,2")
    oracle = SAVE[family](tmp_path)
    with engine(tmp_path, dtype="float32", **{split: 2}, **OPTIONS[family]) as llm:
        assert largest_error(llm, family, oracle) < 2e-3


@slow
def test_cross_attention_on_the_int8_cache(tmp_path):
    model, processor = images.save_mllama(tmp_path)
    with engine(tmp_path, dtype="float32", kv_cache_dtype="int8_per_token_head") as llm:
        answers, logprobs = served(llm, "Mllama")
    exact, plain = (
        expected(each, processor, "Mllama", answers) for each in (model, with_plain_int8(model))
    )
    assert (logprobs - exact).abs().max() < (plain - exact).abs().max()


@shows("PP", family="Mllama", result="Refused")
def test_what_mllama_refuses(tmp_path):
    images.save_mllama(tmp_path)
    with pytest.raises(ValueError, match="pipeline stages for a model with cross-attention"):
        engine(tmp_path, pipeline_parallel_size=2).__enter__()
    one, two = ({"multi_modal_data": {"image": [picture(50, 50)] * count}} for count in (1, 2))
    with engine(tmp_path) as llm:
        for prompt, params, message in [
            (two | {"prompt": "<|image|><|image|>"}, {}, "At most 1 image"),
            (one | {"prompt": "No mark"}, {}, r"0 <\|image\|> tokens for 1 images"),
            ({"prompt": "<|image|>"}, {}, r"1 <\|image\|> tokens for 0 images"),
            (one | {"prompt": "<|image|>"}, {"prompt_logprobs": 0}, "Leave out echo"),
            ({"prompt": "Hi"}, {"bad_words": ["<|image|>"]}, "cannot generate one of them"),
        ]:
            with pytest.raises(Exception, match=message):
                generate(llm, [prompt], **params)
        params = [SamplingParams(max_tokens=1), SamplingParams(max_tokens=1, prompt_logprobs=0)]
        beside = llm.generate([one | {"prompt": "Hi <|image|>"}, "Hi"], params, use_tqdm=False)
        assert len(beside[1].prompt_logprobs) == 2


def test_mllamas_image_is_apart_from_its_context(tmp_path):
    """The published one has 6,404 tokens in an image, and 131,072 of context."""
    images.save_mllama(tmp_path)
    for length in (20, 256):
        scheduler = (
            EngineArgs(str(tmp_path), max_model_len=length, max_num_seqs=1)
            .create_engine_config()
            .scheduler_config
        )
        assert scheduler.max_num_encoder_input_tokens == 40
        assert scheduler.max_num_batched_tokens == max(length, 40)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Qwen2-VL", "Mllama"])
def test_a_quantized_decoder_beside_an_encoder_that_no_setting_names(family, tmp_path):
    model, processor = SAVE[family](tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [n for n in tensors if n.endswith("_proj.weight") and "vis" not in n]:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.tensor(1 / 64)
    save_file(tensors, tmp_path / "model.safetensors")
    update_config(tmp_path, quantization_config={"quant_method": "fp8"})
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight") and "vis" not in name:
            weight.data = (weight.data * 64).to(torch.float8_e4m3fn).float() / 64
    with engine(tmp_path, dtype="float32") as llm:
        assert largest_error(llm, family, (model, processor)) < 2e-3


def test_of_mistrals_two_layouts_the_one_that_can_be_fused_is_read(tmp_path):
    images.save_mistral3(tmp_path)
    sizes = {"dim": 64, "hidden_dim": 64, "n_layers": 2, "n_heads": 2, "n_kv_heads": 2}
    sizes |= {"head_dim": 32, "vocab_size": 300, "norm_eps": 1e-5, "max_position_embeddings": 256}
    (tmp_path / "params.json").write_text(
        json.dumps(sizes | {"vision_encoder": {"patch_size": 14}})
    )
    save_file({"norm.weight": torch.ones(64)}, tmp_path / "consolidated.safetensors")

    def architecture(**options):
        return EngineArgs(str(tmp_path), **options).create_model_config().architecture

    assert architecture() == "Mistral3ForConditionalGeneration"
    assert architecture(config_format="mistral") == "PixtralForConditionalGeneration"
    (tmp_path / "model.safetensors").unlink()
    assert architecture() == "PixtralForConditionalGeneration"
    with pytest.raises(ValueError, match="images in Mistral's own layout"):
        EngineArgs(str(tmp_path), quantization="smoothquant").create_engine_config()


def test_a_videos_positions_may_outrun_the_context():
    table = torch.randn(50, 6)
    angles = AxisAngles(table[:10], [0, 1, 2], 4, lambda: table)
    angles(Batch(None, torch.tensor([[3, 40], [3, 4], [3, 5]]), None, None, {}))
    assert torch.equal(angles.cos_sin[1], table[[40, 4, 5] * 2, range(6)])
