"""The published whisper-tiny, against transformers, on speech that calibrates nothing."""

import pytest
import torch
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs

from support.checkpoints import with_plain_int8
from support.engines import as_tensor, counted_ops, engine, quantize
from support.speech import RATE, SENTENCE, SOUND, WHISPER, WORDS
from vllm_backend_ops import ops
from vllm_backend_plugin import cli

shows, slow = pytest.mark.shows, pytest.mark.slow
OPENING = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
SOUNDS = [SENTENCE, SOUND[8 * RATE : 11 * RATE]]
OPTIONS = {"max_num_batched_tokens": 3000, "max_num_seqs": 2}


@pytest.fixture(scope="module")
def oracle():
    model = AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER, dtype=torch.float32)
    return model.requires_grad_(False), AutoProcessor.from_pretrained(WHISPER)


def transcribe(llm, sounds=SOUNDS, **params):
    prompts = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (each, RATE)}},
            "decoder_prompt": OPENING,
        }
        for each in sounds
    ]
    sampling = SamplingParams(**{"temperature": 0, "max_tokens": 60} | params)
    return llm.generate(prompts, sampling, use_tqdm=False)


def features(processor, sound):
    return processor(sound, sampling_rate=RATE, return_tensors="pt").input_features


def served_and_expected(llm, *oracles):
    """Returns the engine's distribution of some first tokens, and then each oracle's."""
    results = transcribe(llm, max_tokens=4, logprobs=-1, detokenize=False)
    rows = [[as_tensor(each.outputs[0].logprobs) for each in results]]
    for model, processor in oracles:
        rows.append([])
        for sound, each in zip(SOUNDS, results, strict=True):
            tokens = torch.tensor([[*each.prompt_token_ids, *each.outputs[0].token_ids[:-1]]])
            logits = model(features(processor, sound), decoder_input_ids=tokens).logits[0, -4:]
            logits[:, model.generation_config.suppress_tokens] = -torch.inf
            logits[0, model.generation_config.begin_suppress_tokens] = -torch.inf
            rows[-1].append(logits.log_softmax(-1))
    kept = rows[1][0][0].isfinite()
    return [torch.cat(each)[:, kept] for each in rows]


def assert_transcripts_are_transformers(llm, model, processor):
    for sound, result in zip(SOUNDS, transcribe(llm), strict=True):
        tokens = model.generate(features(processor, sound), language="en", task="transcribe")
        expected = processor.decode(tokens[0], skip_special_tokens=True)
        assert len(expected.split()) > 4
        assert result.outputs[0].text.strip() == expected.strip()


def assert_beats_plain_int8(llm, model, processor):
    assert WORDS in transcribe(llm)[0].outputs[0].text
    oracles = (model, processor), (with_plain_int8(model), processor)
    served, exact, plain = served_and_expected(llm, *oracles)
    ours, theirs = ((exact.exp() * (exact - each)).sum(-1).max() for each in (served, plain))
    assert ours <= theirs


@shows("Float", family="Whisper", real=True)
def test_float32(oracle, backend):
    with engine(WHISPER, dtype="float32", **OPTIONS) as llm:
        assert_transcripts_are_transformers(llm, *oracle)
        served, expected = served_and_expected(llm, oracle)
        end = oracle[0].generation_config.eos_token_id
        (eager,) = transcribe(llm, [SENTENCE], logit_bias={end: 100})
        assert eager.outputs[0].token_ids.index(end) == 1  # It is in begin_suppress_tokens.
        with counted_ops(backend) as counts:
            transcribe(llm, [SOUND[:RATE]], max_tokens=5, ignore_eos=True)
    assert (served - expected).abs().max() < 2e-3
    # The encoder's four layers attend once, and only the first step's attend twice in Python.
    assert counts["paged_attention"] + counts["span_attention"] == 4 + 2 * 4


@shows("Int8", family="Whisper", real=True)
def test_int8(oracle, tmp_path, backend):
    with engine(quantize(WHISPER, tmp_path / "int8"), **OPTIONS) as llm:
        assert_beats_plain_int8(llm, *oracle)
        with counted_ops(backend) as counts:
            transcribe(llm, [SOUND[:RATE]], max_tokens=1)
    assert counts["linear"] == 2  # Only the two convolutions are left in float.


@slow
@shows("TP", family="Whisper", real=True)
def test_two_ranks(oracle):
    with engine(WHISPER, dtype="float32", tensor_parallel_size=2, **OPTIONS) as llm:
        served, expected = served_and_expected(llm, oracle)
    assert (served - expected).abs().max() < 2e-3


@slow
@pytest.mark.parametrize(
    "recipe", [{"activations": "per_tensor"}, {"keep_float": ("model.encoder.*",)}], ids=str
)
def test_an_int8_decoder_beside_a_float_encoder(recipe, tmp_path):
    folder, floats = quantize(WHISPER, tmp_path / "int8", **recipe), set()
    noted = ops.linear.observed(lambda x, weight, *_: floats.add(weight.data_ptr()))
    with engine(folder, **OPTIONS) as llm, noted:
        assert WORDS in transcribe(llm, [SENTENCE])[0].outputs[0].text
    assert len(floats) == 2 + 4 * 4  # They are the convolutions, and four in each encoder layer.


@slow
def test_on_the_int8_cache(oracle):
    with engine(WHISPER, kv_cache_dtype="int8_per_token_head", **OPTIONS) as llm:
        assert_beats_plain_int8(llm, *oracle)


@slow
def test_mlus_layout_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot say that this model's encoder is float"):
        quantize(WHISPER, tmp_path / "int8", mlu_layout=True, largest_rotation=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param(
            {"pipeline_parallel_size": 2},
            "(?i)pipeline",
            marks=shows("PP", family="Whisper", result="Refused"),
        ),
        ({"enable_lora": True}, "Merge the adapter"),
        ({"quantization": "smoothquant_w4a8"}, "Use int8"),
        ({"language_model_only": True}, "without audio"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        EngineArgs(WHISPER, **options).create_engine_config()


def test_text_cannot_calibrate_it(tmp_path, capsys):
    (text := tmp_path / "notes.txt").write_text("Bees dance.")
    assert cli.run(["quantize", WHISPER, str(tmp_path / "int8"), f"--calibration={text}"]) != 0
    assert "Leave out --calibration" in capsys.readouterr().err
