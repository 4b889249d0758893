"""GGUF models with their projectors, against transformers on the originals."""

import json
import shutil
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.repo_utils import hf_api

from support.engines import as_tensor, counted_ops, engine
from support.gguf_images import IMAGE_ORIGINALS, projector_file, text_file
from support.gguf_models import checkpoint_of, fixture, rewritten, stored_weights
from support.heads.gguf import gguf_fixture
from support.hub import hub
from support.images import picture
from vllm_backend_errors import RefusalError
from vllm_backend_plugin import cli
from vllm_backend_plugin.startup.gguf import redirect_gguf
from vllm_backend_plugin.weights.sources.files import find_checkpoint
from vllm_backend_plugin.weights.sources.gguf.locating import NotDownloadedError

slow = pytest.mark.slow
OPTIONS = {"dtype": "float32", "max_num_batched_tokens": 320, "limit_mm_per_prompt": {"video": 0}}


def by_default(*names):
    return [x if x in names else pytest.param(x, marks=slow) for x in IMAGE_ORIGINALS]


def in_floats(source, folder, settings=None):
    """Copies a file, with its tensors as the `gguf` package dequantizes them."""
    floats = gguf.GGMLQuantizationType.F32
    tensors = gguf.GGUFReader(source).tensors
    tensors = {x.name: (gguf.dequantize(x.data, x.tensor_type), floats) for x in tensors}
    return rewritten(source, folder / source.name.replace("Q8_0", "F32"), settings, tensors)


def requests(name, with_images=True):
    mark = IMAGE_ORIGINALS[name].mark
    text_alone = [("<s>This is no picture.", [])]
    if not with_images:
        return text_alone
    if name.startswith(("mistral", "qwen2")):  # These take few tokens for an image.
        text_alone.append((f"<s>{mark} or {mark}?", [picture(40, 61), picture(64, 30)]))
    return [(f"<s>What is {mark} here?", [picture(150, 126)]), *text_alone]


def served(llm, asked, new_tokens=4):
    prompts = [
        {"prompt": text} | ({"multi_modal_data": {"image": images}} if images else {})
        for text, images in asked
    ]
    scoring = {"logprobs": -1, "detokenize": False, "ignore_eos": True, "temperature": 0}
    params = SamplingParams(max_tokens=new_tokens, allowed_token_ids=list(range(8, 256)), **scoring)
    return llm.generate(prompts, params, use_tqdm=False)


@torch.no_grad()
def expected(model, processor, asked, results):
    rows = []
    for (text, images), result in zip(asked, results, strict=True):
        inputs = processor(
            text=text, images=images or None, add_special_tokens=False, return_tensors="pt"
        )
        length, extra = inputs["input_ids"].shape[1], result.outputs[0].token_ids[:-1]
        assert length == len(result.prompt_token_ids)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([extra])], dim=1)
        for key in inputs.keys() & {"attention_mask", "mm_token_type_ids", "token_type_ids"}:
            inputs[key] = inputs[key][:, [*range(length), *[length - 1] * len(extra)]]
        model.model.rope_deltas = None  # which Qwen keeps from the last request
        rows.append(model(**inputs, use_cache=False).logits[0, length - 1 :].log_softmax(dim=-1))
    return torch.cat(rows)


def logprobs_of(results):
    return torch.cat([as_tensor(each.outputs[0].logprobs) for each in results])


def largest_error(llm, name, with_images=True):
    original, asked = IMAGE_ORIGINALS[name], requests(name, with_images)
    results = served(llm, asked)
    exact = expected(original.model(), original.processor(), asked, results)
    return (logprobs_of(results) - exact).abs().max()


@pytest.mark.parametrize("name", by_default("smolvlm", "gemma4-small", "mistral3", "qwen2.5-vl"))
def test_in_floats_the_answers_are_the_originals(name, tmp_path):
    in_floats(projector_file(name), tmp_path)
    with engine(in_floats(text_file(name), tmp_path), **OPTIONS) as llm:
        assert largest_error(llm, name) < 2e-3


def with_rounded_inputs(model):
    """Has the layers' linears round each 32 inputs to 255 levels, as Q8_0's kernels do."""

    def rounded(x):
        groups = x.unflatten(-1, (-1, 32))
        step = groups.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
        return ((groups / step).round() * step).flatten(-2)

    for name, layer in model.named_modules():
        has_experts = type(layer).__name__.endswith("Experts")
        is_linear = isinstance(layer, torch.nn.Linear) and layer.in_features % 32 == 0
        if has_experts or (is_linear and any(x in name for x in (".layers.", ".blocks.", "head"))):
            layer.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0]), *inputs[1:]))
        if has_experts:
            layer._apply_gate = lambda x, exact=layer._apply_gate: rounded(exact(x))
    return model


def assert_only_inputs_are_rounded(llm, name):
    """Random weights amplify rounding each in their own way, so the bar is a simulation's."""
    original, asked = IMAGE_ORIGINALS[name], requests(name)
    results = served(llm, asked)
    exact, simulated = (
        expected(model, original.processor(), asked, results)
        for model in (original.model(), with_rounded_inputs(original.model()))
    )
    ours, theirs = ((each - exact).abs().max() for each in (logprobs_of(results), simulated))
    assert ours < 2 * theirs


@pytest.mark.parametrize("name", by_default("qwen3.5"))
def test_in_q8_0_only_the_inputs_are_rounded(name):
    with engine(text_file(name), **OPTIONS) as llm:
        assert_only_inputs_are_rounded(llm, name)


@slow
@pytest.mark.parametrize(
    ("name", "split"), [("smolvlm", "tensor_parallel_size"), ("qwen3-vl", "pipeline_parallel_size")]
)
def test_on_two_workers(name, split, tmp_path):
    """Ranks cannot share the one block of Q8_0 that these models' rows have."""
    in_floats(projector_file(name), tmp_path)
    with engine(in_floats(text_file(name), tmp_path), **{split: 2}, **OPTIONS) as llm:
        assert largest_error(llm, name) < 2e-3


@pytest.mark.parametrize(
    "kind", ["Q8_0", *(pytest.param(x, marks=slow) for x in ("F32", "F16", "BF16"))]
)
def test_a_named_projector_of_each_type_serves_a_chat_on_the_fused_layers(kind, tmp_path, backend):
    named = {"mmproj": str(projector_file("smolvlm", kind))}
    parts = [{"type": "image_pil", "image_pil": picture(30, 30)}, {"type": "text", "text": "What?"}]
    with engine(
        in_floats(text_file("smolvlm"), tmp_path), additional_config=named, **OPTIONS
    ) as llm:
        with counted_ops(backend) as counts:
            (result,) = llm.chat([{"role": "user", "content": parts}], SamplingParams(max_tokens=1))
        if kind == "Q8_0":
            assert_only_inputs_are_rounded(llm, "smolvlm")
        else:
            assert largest_error(llm, "smolvlm") < 2e-3
    tiles, image = 5, IMAGE_ORIGINALS["smolvlm"].config().image_token_id
    assert result.prompt_token_ids.count(image) == tiles * 16
    assert counts["layer_norm"] >= tiles * 2 * 2  # The fused layers take a tile at a time.
    assert counts["group_scaled_linear"] == (tiles * 2 * 4 if kind == "Q8_0" else 0)


@pytest.mark.parametrize(
    "name", ["qwen2.5-vl", *(pytest.param(x, marks=slow) for x in ("qwen3-vl", "qwen3-vl-moe"))]
)
def test_without_a_projector_qwens_file_is_a_text_model(name, tmp_path):
    with engine(in_floats(text_file(name), tmp_path), dtype="float32") as llm:
        assert llm.model_config.architecture.endswith("ForCausalLM")
        assert largest_error(llm, name, with_images=False) < 2e-3


@pytest.mark.parametrize("name", IMAGE_ORIGINALS)
def test_a_projectors_weights_are_the_originals(name):
    def short(key):
        return key.removeprefix("model.").replace("tower.vision_model.", "tower.")

    original = checkpoint_of(IMAGE_ORIGINALS[name].model())
    unread = "language_model", "text_model", "lm_head", "audio"
    original = {short(x): y for x, y in original.items() if not any(z in x for z in unread)}
    stored = {short(key): values for key, values in stored_weights(projector_file(name))}
    assert stored.keys() == original.keys()
    assert all(torch.equal(stored[key].float(), original[key]) for key in stored)


@slow
@pytest.mark.parametrize("name", IMAGE_ORIGINALS)
def test_with_no_option_a_second_start_answers_as_the_first(name):
    """That is in bfloat16, and from the packed weights in the cache."""
    answers = []
    for _ in range(2):
        with engine(text_file(name), speculation=True, max_num_batched_tokens=None) as llm:
            answers.append(logprobs_of(served(llm, requests(name))))
    assert answers[0].isfinite().all()
    assert torch.equal(*answers)


@slow
def test_gemma4_may_have_only_its_second_embedding_in_floats(tmp_path):
    source, name = text_file("gemma4-small"), "per_layer_token_embd.weight"
    (table,) = (each for each in gguf.GGUFReader(source).tensors if each.name == name)
    floats = gguf.dequantize(table.data, table.tensor_type).astype("float16")
    tensors = {name: (floats, gguf.GGMLQuantizationType.F16)}
    place(projector_file("gemma4-small"), tmp_path / "mmproj.gguf")
    answers = []
    for model in source, rewritten(source, tmp_path / "model.gguf", tensors=tensors):
        with engine(model, **OPTIONS) as llm:
            answers.append(logprobs_of(served(llm, requests("gemma4-small"))))
    assert torch.equal(*answers)


@slow
def test_a_drafting_head_beside_a_projector_changes_no_answer(tmp_path):
    source, original = gguf_fixture("qwen3.5"), IMAGE_ORIGINALS["qwen3.5"]
    tokens = gguf.GGUFReader(source).fields["tokenizer.ggml.tokens"].contents()
    for control, token in zip(
        [3, 4, 5, tokens.index("<think>")], original.tokens.values(), strict=True
    ):
        tokens[control] = token
    settings = {"tokenizer.ggml.tokens": tokens, "qwen35.context_length": 1024}
    model = rewritten(source, tmp_path / "model.gguf", settings)
    place(projector_file("qwen3.5"), tmp_path / "mmproj.gguf")
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    with engine(model, **OPTIONS) as llm:
        plain = served(llm, requests("qwen3.5"), 24)
    with engine(model, disable_log_stats=False, **drafting, **OPTIONS) as llm:
        drafted = served(llm, requests("qwen3.5"), 24)
        assert {x.name: x for x in llm.get_metrics()}["vllm:spec_decode_num_draft_tokens"].value
    assert torch.equal(logprobs_of(plain), logprobs_of(drafted))


@slow
def test_an_early_file_of_mistral_small_has_llamas_architecture(tmp_path):
    fields = gguf.GGUFReader(source := text_file("mistral-small")).fields
    own = {key: each.contents() for key, each in fields.items() if key.startswith("mistral3.")}
    settings = dict.fromkeys(own) | {"general.architecture": "llama"}
    settings |= {key.replace("mistral3", "llama"): value for key, value in own.items()}
    in_floats(projector_file("mistral-small"), tmp_path)
    with engine(in_floats(source, tmp_path, settings), **OPTIONS) as llm:
        assert largest_error(llm, "mistral-small") < 2e-3


def test_early_files_of_gemma3(tmp_path):
    """They swap the names of an MLP's linears, and lack the image's token."""
    model, projector = text_file("gemma3"), projector_file("gemma3")
    tokens = gguf.GGUFReader(model).fields["tokenizer.ggml.tokens"].contents()
    tokens[tokens.index("<image_soft_token>")] = "<unused>"
    swapped = {
        each.name.replace(ours, other): (each.data, each.tensor_type)
        for each in gguf.GGUFReader(projector).tensors
        for ours, other in [("ffn_up", "ffn_down"), ("ffn_down", "ffn_up")]
        if ours in each.name
    }
    in_floats(rewritten(projector, tmp_path / "mmproj-Q8_0", tensors=swapped), tmp_path).rename(
        tmp_path / "mmproj.gguf"
    )
    with engine(in_floats(model, tmp_path, {"tokenizer.ggml.tokens": tokens}), **OPTIONS) as llm:
        assert largest_error(llm, "gemma3") < 2e-3


def test_an_early_projector_of_qwen2_vl_has_a_table_that_is_not_used(tmp_path):
    source, zeros = projector_file("qwen2-vl"), torch.zeros(10, 10).numpy()
    unused = {"v.position_embd.weight": (zeros, gguf.GGMLQuantizationType.F32)}
    early = rewritten(source, tmp_path / "mmproj.gguf", tensors=unused)
    assert dict(stored_weights(early)).keys() == dict(stored_weights(source)).keys()


def redirected(model, download=True, **options):
    redirect_gguf(arguments := EngineArgs(str(model), **options), download)
    return Path(arguments.model)


def projector_of(model, **options):
    """Returns the name of the projector that would be served, if any."""
    *text, last = find_checkpoint(redirected(model, **options), "hf").files
    return last.name if text else None


def place(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, path)


@pytest.mark.parametrize(
    ("model", "files", "chosen"),
    [
        ("a-Q4_K_M", "mmproj-F32 mmproj-F16 mmproj-a-Q8_0", "mmproj-a-Q8_0"),
        ("a-F16", "mmproj-F32 a.mmproj-f16 mmproj-Q8_0", "a.mmproj-f16"),
        ("Q8_0/a-Q8_0", "mmproj-Q8_0 Q8_0/mmproj-F32", "mmproj-F32"),
        ("Q8_0/a-Q8_0", "mmproj-F16 other/mmproj-Q8_0", "mmproj-F16"),
        ("a-Q8_0", "other/mmproj-Q8_0 ._mmproj-Q8_0", None),
    ],
)
def test_the_nearest_projector_is_taken(model, files, chosen, tmp_path):
    place(text_file("smolvlm"), tmp_path / f"{model}.gguf")
    for file in files.split():
        place(projector_file("smolvlm"), tmp_path / f"{file}.gguf")
    assert projector_of(f"{tmp_path}:{model.rpartition('-')[2]}") == (chosen and f"{chosen}.gguf")


def test_options_name_a_projector_or_leave_it_out():
    model, named = text_file("smolvlm"), {"mmproj": "mmproj-smolvlm-F16.gguf"}
    assert projector_of(model) == "mmproj-smolvlm-Q8_0.gguf"
    assert projector_of(model, additional_config=named) == named["mmproj"]
    assert projector_of(model, additional_config=named, language_model_only=True) is None
    assert projector_of(model, enable_lora=True) is None
    for target, file, message in [
        (model, "absent.gguf", "absent.gguf is missing"),
        (model, str(model), "is no projector: its architecture is llama"),
        (model.parents[2], "any.gguf", "is no GGUF model, so it takes no mmproj"),
    ]:
        with pytest.raises(RefusalError, match=message):
            redirected(target, additional_config={"mmproj": file})


@pytest.mark.parametrize(
    ("model", "projector", "changes", "message"),
    [
        (text_file("gemma3"), "smolvlm", {}, "another model .*: .* architecture llama, not gemma3"),
        (fixture("llama"), "smolvlm", {}, "another model .*: the model has no token <image>"),
        (
            text_file("qwen3.5"),
            "qwen3-vl",
            {},
            "another model .* feeds 1 of the text's layers, not 0",
        ),
        (
            text_file("gemma3"),
            "gemma3",
            {"vision.projection_dim": 2560},
            "2,560 values, .* takes 32",
        ),
        (
            text_file("gemma3"),
            "gemma3",
            {"projector_type": "ldp"},
            "type ldp, which .* cannot read",
        ),
        (text_file("gemma3"), "gemma3", {"vision.block_count": 3}, "damaged: .* no tensor for"),
        (text_file("gemma3"), "gemma3", {"vision.block_count": 10**9}, "block_count"),
        (text_file("gemma3"), "gemma3", {"vision.patch_size": 8}, "shape of v.patch_embd.weight"),
        (text_file("gemma3"), "gemma3", {"vision.image_std": [0.0] * 3}, "image_std .* above 0"),
        (text_file("mistral3"), "mistral3", {"vision.spatial_merge_size": None}, "Pixtral 12B"),
    ],
)
def test_an_unfit_projector_is_refused_if_named_and_else_passed_over(
    model, projector, changes, message, tmp_path, plugin_log
):
    settings = {f"clip.{key}": value for key, value in changes.items()}
    file = rewritten(projector_file(projector), tmp_path / "mmproj.gguf", settings)
    model = place(model, tmp_path / "model.gguf")
    with pytest.raises(RefusalError, match=message) as refusal:
        redirected(model, additional_config={"mmproj": str(file)})
    assert projector_of(model) is None
    warnings = {each.getMessage() for each in plugin_log.records if each.levelname == "WARNING"}
    assert warnings == {f"{refusal.value} Until then, the model takes no images."}


def test_in_a_folder_of_many_models_each_gets_its_own_projector(tmp_path):
    (tmp_path / "mmproj-empty.gguf").touch()
    for name in "qwen2-vl", "qwen2.5-vl", "gemma3":  # The first two would fit each other's.
        place(text_file(name), tmp_path / f"{name}.gguf")
        place(projector_file(name), tmp_path / f"mmproj-{name}.gguf")
    for name in "qwen2-vl", "qwen2.5-vl", "gemma3":
        assert projector_of(tmp_path / f"{name}.gguf") == f"mmproj-{name}.gguf"
    (tmp_path / "mmproj-qwen2-vl.gguf").unlink()
    assert projector_of(tmp_path / "qwen2-vl.gguf") is None


def test_a_repositorys_projector_is_downloaded_if_it_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    files = {f"mmproj-{x}.gguf": projector_file("smolvlm", x).read_bytes() for x in ("F16", "Q8_0")}
    files["Q8_0/a-Q8_0.gguf"] = text_file("smolvlm").read_bytes()
    files["b-Q4_0.gguf"] = fixture("qwen2").read_bytes()

    def downloaded():
        return {file.name for file in tmp_path.rglob("mmproj*.gguf")}

    with hub(files) as url:
        monkeypatch.setattr(hf_api(), "endpoint", url)
        assert projector_of("owner/repo:Q4_0") is None
        assert projector_of("owner/repo:Q8_0", language_model_only=True) is None
        with pytest.raises(NotDownloadedError, match="header of owner/repo/mmproj-Q8_0"):
            redirected("owner/repo:Q8_0", download=False)
        assert not downloaded()
        assert {projector_of("owner/repo:Q8_0")} == downloaded() == {"mmproj-Q8_0.gguf"}
        named = {"mmproj": "mmproj-F16.gguf"}
        assert projector_of("owner/repo:Q8_0", additional_config=named) == "mmproj-F16.gguf"
    with hub({}, 503) as url:
        monkeypatch.setattr(hf_api(), "endpoint", url)
        assert projector_of("owner/repo:Q8_0") == "mmproj-Q8_0.gguf"


@pytest.mark.parametrize("name", ["qwen2.5-vl", "gemma4"])
def test_the_originals_config_supplies_what_the_files_lack(name, tmp_path):
    original = IMAGE_ORIGINALS[name].config()
    original.vision_config.window_size = 56
    original.save_pretrained(tmp_path)
    folder = redirected(text_file(name), hf_config_path=str(tmp_path))
    assert json.loads((folder / "config.json").read_text())["vision_config"]["window_size"] == 56


@slow
def test_qwens_published_config_is_flat_and_may_be_named(tmp_path):
    config = IMAGE_ORIGINALS["qwen2.5-vl"].config().to_dict()
    config = config.pop("text_config") | config
    rotary = config.pop("rope_parameters")
    config["rope_theta"] = rotary["rope_theta"]
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rotary["mrope_section"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    in_floats(projector_file("qwen2.5-vl"), tmp_path)
    model = in_floats(text_file("qwen2.5-vl"), tmp_path)
    for alone in True, False:
        with engine(
            model, hf_config_path=str(tmp_path), language_model_only=alone, **OPTIONS
        ) as llm:
            assert largest_error(llm, "qwen2.5-vl", with_images=not alone) < 2e-3


@slow
@pytest.mark.parametrize(
    ("name", "bound", "most"),
    [("qwen2.5-vl", {"max_pixels": 30 * 14 * 14}, 30), ("gemma4", {"max_soft_tokens": 70}, 70)],
)
def test_the_processors_options_bound_an_images_tokens(name, bound, most):
    with engine(text_file(name), mm_processor_kwargs=bound, **OPTIONS) as llm:
        result, *_ = served(llm, requests(name))
    assert (
        most / 2
        < result.prompt_token_ids.count(IMAGE_ORIGINALS[name].config().image_token_id)
        <= most
    )


def test_doctor_counts_the_projector(capsys):
    def facts(*options):
        assert cli.run(["doctor", str(text_file("smolvlm")), "--json", *options]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed[printed.rfind("\n{") + 1 :])["model"]

    file = projector_file("smolvlm", "BF16")
    text, whole = facts("--language-model-only"), facts("--mmproj", str(file))
    assert (text["projector"], whole["projector"]) == (None, str(file))
    values = sum(int(each.n_elements) for each in gguf.GGUFReader(file).tensors)
    assert (
        whole["weight_bytes"] - text["weight_bytes"] == whole["projector_size_bytes"] == 2 * values
    )
