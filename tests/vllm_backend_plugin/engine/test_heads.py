"""Drafting heads. A wrong one would only be slow, so their logits are compared with oracles."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from support.checkpoints import VOCABULARY, save_tiny, with_plain_int8
from support.engines import counted_ops, engine, generate, quantize, random_prompts
from support.heads import HEADS
from support.heads.assistant import WINDOW
from support.heads.gguf import GGUF_ORIGINALS, gguf_fixture, gguf_oracle, llama_cpp_drafts
from support.speculation import FEW, answers, drafted_and_accepted, metric
from vllm_backend_errors import RefusalError
from vllm_backend_ops import ops
from vllm_backend_plugin.runtime import heads

pytestmark = pytest.mark.usefixtures("drafts_are_free")
slow = pytest.mark.slow

OPTIONS = {"max_model_len": 128, "disable_log_stats": False}
REPEATING = {"allowed_token_ids": FEW[:3], "frequency_penalty": 0.2}
"""With these, prompt lookup is often right, so that a step leaves the head several tokens."""
ERROR_OF_4_BITS = 2.3 / 8 / 12**0.5
"""A step is an eighth of a group's peak of about 2.3 deviations, and rounding adds 1/√12 of it."""
USUAL = "Qwen3.5", "DeepSeek-V3", "Gemma 4 with centroids", "EAGLE3"


def each_head(usual=USUAL):
    names = [pytest.param(name, marks=() if name in usual else slow) for name in HEADS]
    return pytest.mark.parametrize("name", names)


def drafting_engine(drafting, model=None, **options):
    if config := drafting.speculative_config:
        options["speculative_config"] = dict(config)
    return engine(model or drafting.model, speculation=True, **OPTIONS | options)


def drafted_logits(llm, prompt, max_tokens=30, **changes):
    """Returns, for each step after which the head drafted, the known tokens and its logits."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **changes)
    llm.llm_engine.add_request("only", {"prompt_token_ids": prompt}, params)
    (request,) = llm.llm_engine.engine_core.engine_core.scheduler.requests.values()
    rows, steps = [], []
    with ops.token_logprobs.observed(lambda logits, _: rows.append(logits[0].to("cpu", copy=True))):
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
            if rows:
                steps.append((list(request.all_token_ids), torch.stack(rows[:3])))
                rows.clear()
    return steps


def token_ids(oracle, tokens, logits):
    """A head with a vocabulary of its own has logits for that alone."""
    given = oracle(tokens, [])[0].isfinite().nonzero()[:, 0]
    return given if logits.shape[1] == len(given) else torch.arange(logits.shape[1])


def beside_oracle(steps, oracle):
    """Returns our log-probabilities and the oracle's, over the tokens that a head can give."""
    ours, theirs = [], []
    for tokens, logits in steps:
        ids = token_ids(oracle, tokens, logits)
        expected = oracle(tokens, ids[logits.argmax(dim=1)[:-1]].tolist())[:, ids]
        ours.append(logits.log_softmax(dim=1))
        theirs.append(expected.log_softmax(dim=1))
    return torch.cat(ours), torch.cat(theirs)


def errors(steps, oracle):
    """Returns the error of each row of logits, as a share of that row's spread."""
    ours, theirs = beside_oracle(steps, oracle)
    return (ours - theirs).std(dim=1) / theirs.std(dim=1)


def assert_as_good_as_plain_int8(steps, oracle, allowance=0, in_model_too=False):
    """A random head amplifies rounding, and may change experts, so the bar is a simulation's."""
    model, head, *rest = oracle.args
    model = with_plain_int8(model) if in_model_too else model
    plain = partial(oracle.func, model, with_plain_int8(head), *rest, **oracle.keywords)
    simulated = []
    for tokens, logits in steps:
        ids = token_ids(oracle, tokens, logits)
        drafts = []
        while len(drafts) < len(logits) - 1:
            drafts.append(int(plain(tokens, drafts)[-1].argmax()))
        simulated.append((tokens, plain(tokens, drafts)[:, ids]))
    ours, theirs = errors(steps, oracle), errors(simulated, oracle)
    assert ours.mean() < 1.5 * theirs.mean() + allowance
    # Later drafts compound the error, and a changed expert makes one as good as unrelated.
    first = errors([(tokens, logits[:1]) for tokens, logits in steps], oracle)
    has_experts = any("experts" in name for name, _ in head.named_parameters())
    assert (first > 0.5).sum() <= 2 * has_experts


def oracle_of(drafting):
    # After a prompt, transformers lets an assistant see one key more than the model's window.
    is_assistant = (drafting.speculative_config or {}).get("method") == "mtp"
    return partial(drafting.oracle, sliding_keys=WINDOW) if is_assistant else drafting.oracle


@each_head(usual=HEADS)
def test_the_logits_are_the_oracles(name, tmp_path):
    drafting = HEADS[name](tmp_path)
    short, long = random_prompts([2, 70])  # The long one is read in chunks.
    with drafting_engine(drafting, dtype="float32") as llm:
        steps = drafted_logits(llm, short, **REPEATING) + drafted_logits(llm, long, 8)
        assert drafted_and_accepted(llm)[1] > 3
        cached = drafted_logits(llm, long, 8)  # It finds the head's cache where the model's is.
    assert max(len(logits) for _, logits in steps) == 3
    ours, theirs = beside_oracle(steps + cached, oracle_of(drafting))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


@each_head()
def test_a_head_changes_no_answer(name, tmp_path):
    drafting = HEADS[name](tmp_path)
    with engine(drafting.model, **OPTIONS) as llm:
        expected = answers(llm)
    with drafting_engine(drafting) as llm:
        assert answers(llm) == expected
        drafted, accepted = drafted_and_accepted(llm)
    assert drafted > accepted > 10


def first_drafts(llm, prompts):
    """Returns the first two drafts that followed each sequence of tokens."""
    params = SamplingParams(temperature=1, seed=0, max_tokens=14, ignore_eos=True)
    for index, prompt in enumerate(prompts):
        llm.llm_engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
    requests, found = llm.llm_engine.engine_core.engine_core.scheduler.requests.values(), {}
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
        found |= {tuple(each.all_token_ids): each.spec_token_ids[:2] for each in requests}
    return {tokens: drafts for tokens, drafts in found.items() if len(drafts) == 2}


def assert_same_drafts(first, second):
    assert len(both := first.keys() & second.keys()) > 3
    assert all(first[tokens] == second[tokens] for tokens in both)


@pytest.mark.parametrize("name", ["GLM-4-MoE", "Gemma 4"])
def test_each_request_of_a_batch_gets_the_drafts_that_it_gets_alone(name, tmp_path):
    prompts = random_prompts([3, 9, 40])
    with drafting_engine(HEADS[name](tmp_path), enable_prefix_caching=False) as llm:
        together = first_drafts(llm, prompts)
        for prompt in prompts:
            assert_same_drafts(first_drafts(llm, [prompt]), together)


@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 4 with centroids", "EAGLE3"])
def test_its_steps_are_replayed(name, tmp_path, backend):
    varied = {"temperature": 2, "seed": 0, "max_tokens": 50, "ignore_eos": True}
    with drafting_engine(HEADS[name](tmp_path)) as llm:
        generate(llm, [[5, 6]], **varied)
        with counted_ops(backend) as counts:
            generate(llm, [[5, 6]], **varied)
    assert counts["token_logprobs"] > 5 * counts["sample"]


@slow
@pytest.mark.parametrize("name", USUAL)
def test_two_tensor_parallel_ranks_draft_as_one_does(name, tmp_path):
    def drafts(ranks):
        with drafting_engine(drafting, dtype="float32", tensor_parallel_size=ranks) as llm:
            return first_drafts(llm, random_prompts([9, 60]))

    drafting = HEADS[name](tmp_path)
    assert_same_drafts(drafts(2), drafts(1))


def with_only_the_head_rounded(source, folder, bits=8):
    """A random model amplifies its own rounding, which would hide the head's."""
    return quantize(source, folder, bits=bits, keep_float=("*",), calibration_tokens=256)


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("Qwen3.5", 4),
        ("DeepSeek-V3", 8),
        *(pytest.param(x, 8, marks=slow) for x in ("Qwen3.6 MoE", "Qwen3-Next", "GLM-4-MoE")),
        pytest.param("Qwen3.5 with images", 8, marks=slow),
    ],
)
def test_a_conversion_keeps_the_head_in_int8(name, bits, tmp_path):
    (source := tmp_path / "float").mkdir()
    drafting = HEADS[name](source)
    model = with_only_the_head_rounded(source, tmp_path / "rounded", bits)
    tensors = {x: y for file in model.glob("*.safetensors") for x, y in load_file(file).items()}
    projection = next(x for x in tensors if x.endswith(("mtp.fc.qweight", "eh_proj.qweight")))
    assert tensors[projection].dtype == torch.int8
    with drafting_engine(drafting, model, dtype="float32") as llm:
        steps = drafted_logits(llm, random_prompts([20])[0])
    assert_as_good_as_plain_int8(steps, drafting.oracle)


@pytest.mark.parametrize("name", ["EAGLE3", pytest.param("Gemma 4", marks=slow)])
def test_beside_a_quantized_model_a_float_head_is_rounded(name, tmp_path, backend):
    drafting = HEADS[name](tmp_path)
    model = with_only_the_head_rounded(drafting.model, tmp_path / "rounded")
    options = {"dtype": "float32", "enforce_eager": True}
    with drafting_engine(drafting, model, **options) as llm, counted_ops(backend) as used:
        steps = drafted_logits(llm, random_prompts([20])[0])
    assert used["int8_linear"] > 4 * used["token_logprobs"] == 4 * used["group_scaled_linear"]
    assert_as_good_as_plain_int8(steps, oracle_of(drafting), allowance=ERROR_OF_4_BITS)


def test_a_quantized_checkpoint_may_keep_its_head_in_float_without_saying_so(tmp_path):
    (source := tmp_path / "float").mkdir()
    drafting = HEADS["Qwen3.5"](source)
    model = with_only_the_head_rounded(source, tmp_path / "rounded")
    (file,) = model.glob("*.safetensors")
    tensors = {x: y for x, y in load_file(file).items() if not x.startswith("mtp.fc.")}
    projection = load_file(source / "model.safetensors")["mtp.fc.weight"]
    save_file(tensors | {"mtp.fc.weight": projection}, file)
    with drafting_engine(drafting, model, dtype="float32") as llm:
        steps = drafted_logits(llm, random_prompts([20])[0])
    assert_as_good_as_plain_int8(steps, drafting.oracle)


def test_the_cheap_head_serves_only_text_of_common_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(heads, "CHEAP_TOKENS", 160)
    drafting = HEADS["Qwen3.5"](tmp_path)
    with drafting_engine(drafting, dtype="float32") as llm:
        common = drafted_logits(llm, [*range(20, 60)], 6)
        rare = drafted_logits(llm, [*range(200, 240)], 6)
    assert {logits.shape[1] for _, logits in common} == {160}
    assert {logits.shape[1] for _, logits in rare} == {VOCABULARY}
    assert errors(common, drafting.oracle).max() < 1.5 * ERROR_OF_4_BITS


def without(folder, name):
    tensors = load_file(file := folder / "model.safetensors")
    del tensors[name]
    save_file(tensors, file)


def test_a_damaged_head_is_left_out_unless_it_is_asked_for(tmp_path, plugin_log):
    drafting = HEADS["Qwen3.5"](tmp_path)
    without(tmp_path, "mtp.layers.0.mlp.down_proj.weight")
    with drafting_engine(drafting) as llm:
        assert not drafted_logits(llm, [5, 6])
    assert any("not used" in each and "down_proj" in each for each in plugin_log.messages)
    with (
        pytest.raises(RefusalError, match=r"no tensor for mtp\.layers\.0\.mlp\.down_proj"),
        drafting_engine(drafting, speculative_config={"method": "mtp"}),
    ):
        pass


@pytest.mark.parametrize("method", ["mtp", "qwen3_5_mtp"])
def test_the_checkpoints_head_can_be_asked_for_by_name(method, tmp_path):
    config = {"method": method, "num_speculative_tokens": 2}
    with drafting_engine(HEADS["Qwen3.5"](tmp_path), speculative_config=config) as llm:
        assert max(len(logits) for _, logits in drafted_logits(llm, [5, 6])) == 2


def refusal(model, config):
    with pytest.raises(RefusalError) as caught, engine(model, speculative_config=config, **OPTIONS):
        pass
    return str(caught.value)


def test_a_head_that_is_asked_for_must_be_there(tmp_path):
    HEADS["Qwen3.5"](tmp_path)
    without(tmp_path, "mtp.fc.weight")
    assert "holds no MTP head" in refusal(tmp_path, {"method": "mtp"})
    save_tiny(tmp_path / "llama", "llama")
    assert "Use the method ngram" in refusal(tmp_path / "llama", {"method": "mtp"})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "mtp", "num_speculative_token": 1}, "takes no num_speculative_token"),
        ({"method": "mtp", "quantization": "fp8"}, "takes no quantization"),
        ({"method": "eagle3"}, "needs a head"),
        ({"method": "eagle3", "model": "other"}, "other is not an EAGLE3 head"),
        ({"method": "mtp", "model": "other"}, "other is not an assistant"),
    ],
)
def test_a_wrong_config_is_refused_by_name(config, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    HEADS["Qwen3.5"](tmp_path / "model")
    save_tiny(tmp_path / "other", "llama")
    assert message in refusal(tmp_path / "model", config)


def test_a_context_that_fits_without_the_head_is_served_without_it(tmp_path, plugin_log):
    with drafting_engine(HEADS["GLM-4-MoE"](tmp_path), kv_cache_memory_bytes=147_600) as llm:
        assert not drafted_logits(llm, [5, 6])
    assert any("too little room" in each for each in plugin_log.messages)


def test_a_prompt_that_shares_the_start_of_a_block_gets_the_heads_entries_too(tmp_path):
    drafting, (prompt,) = HEADS["Qwen3.5"](tmp_path), random_prompts([50])
    with drafting_engine(drafting, dtype="float32", block_size=64, prefix_match_unit=16) as llm:
        drafted_logits(llm, prompt, 3)
        steps = drafted_logits(llm, [*prompt, 5, 6, 7], 8)
        assert metric(llm, "prefix_cache_hits") == 48
    torch.testing.assert_close(*beside_oracle(steps, drafting.oracle), atol=2e-3, rtol=0)


def test_a_separate_head_must_be_whole_and_fit_the_model(tmp_path):
    config = HEADS["EAGLE3 speculators"](tmp_path).speculative_config
    save_tiny(tmp_path / "narrow", "llama", num_hidden_layers=8, hidden_size=64)
    assert "a model with other sizes" in refusal(tmp_path / "narrow", dict(config))
    without(tmp_path / "head", "fc.weight")
    assert "no tensor for model.fc.weight" in refusal(tmp_path / "model", dict(config))


@pytest.mark.parametrize("name", GGUF_ORIGINALS)
def test_a_gguf_files_head_drafts_as_the_oracle_and_llama_cpp_do(name):
    oracle, cases = gguf_oracle(name), llama_cpp_drafts(name)
    options = {"skip_tokenizer_init": True, "dtype": "float32", "max_model_len": 96}
    with engine(gguf_fixture(name), speculation=True, **OPTIONS | options) as llm:
        steps = []
        for *prompt, last in (case["tokens"] for case in cases):
            steps.append(drafted_logits(llm, prompt, 5, allowed_token_ids=[last])[0])
    assert_as_good_as_plain_int8(steps, oracle, in_model_too=True)
    # llama.cpp rounds too, and sees one entry more, so even the oracle has only 13 to 19 of its 21.
    firsts = zip(steps, cases, strict=True)
    assert sum(logits[0].argmax() == case["drafts"][0] for (_, logits), case in firsts) >= 12


@pytest.mark.parametrize("name", GGUF_ORIGINALS)
def test_without_rounding_the_oracle_drafts_just_as_llama_cpp_does(name):
    oracle = gguf_oracle(name)
    for case in llama_cpp_drafts(name, "F32"):
        logits = oracle(case["tokens"], case["drafts"][:-1], as_llama_cpp=True)
        assert logits.argmax(dim=1).tolist() == case["drafts"]
