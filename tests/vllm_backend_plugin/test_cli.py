"""`vllm-backend quantize` and `vllm-backend eval`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer
from vllm.engine.arg_utils import EngineArgs

from support.checkpoints import oracle_logprobs, save_tiny
from support.engines import engine, mean_kl, random_prompts, run_scored
from support.int8_formats import with_stored_int8
from vllm_backend_plugin import cli

TEXT = "The kiln must cool for two days.\n\nOpen it sooner, and the glaze will craze.\n"
WEIGHTS = "model-00001.safetensors"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder.parent / "text.txt").write_text(TEXT)
    return folder, save_tiny(folder, "llama", num_hidden_layers=2, intermediate_size=200)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        result, printed = cli.run(list(map(str, arguments))), capsys.readouterr()
        assert result == status, printed.err
        return printed

    return run


def test_quantize_then_serve_then_replace(source, run, tmp_path, plugin_log):
    (folder, oracle), out = source, tmp_path / "new/int8"
    printed = run("quantize", folder, out)
    assert "Calibrating: 100%" in printed.err
    told = re.search(
        r"int8: 0\.\d MiB\.\n.* mean KL from the float model is ([\d.]+),", printed.out
    )
    with engine(out) as llm:
        assert llm.get_tokenizer().encode("kiln") == AutoTokenizer.from_pretrained(folder).encode(
            "kiln"
        )
        assert 0.5 < mean_kl(run_scored(llm, random_prompts()), oracle) / float(told[1]) < 2
    assert f"the mean KL from the float model was {told[1]}" in plugin_log.text

    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    before = (out / WEIGHTS).read_bytes()
    assert "add --replace" in run("quantize", folder, out, status=1).err
    unknown = "--replace", "--keep-float", "*.gate"
    assert "matches no linear" in run("quantize", folder, out, *unknown, status=1).err
    assert "is quantized already" in run("quantize", out, tmp_path / "twice", status=1).err
    assert (out / WEIGHTS).read_bytes() == before

    # Static ranges from two tokens clip nearly everything.
    poor = "--activations", "per-tensor", "--calibration-tokens", 2, "--no-rotation"
    printed = run("quantize", folder, out, "--replace", "--keep-float", "lm_head", *poor)
    assert "warning: " in printed.err
    assert "lm_head.weight" in load_file(out / WEIGHTS)
    assert list(out.parent.iterdir()) == [out]
    EngineArgs(str(out)).create_engine_config()
    assert re.search(r"hard to quantize .* is \d+\.\d{4}", plugin_log.text)


def test_vllm_mlus_layout_from_the_users_text(source, run, tmp_path):
    folder, oracle = source
    (tmp_path / "saved.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    options = "--layout", "mlu", "--no-rotation", "--alpha", 1, "--dtype", "float32"
    run("quantize", folder, tmp_path / "mlu", "--calibration", tmp_path / "saved.txt", *options)

    stored = load_file(tmp_path / "mlu" / WEIGHTS)
    assert {name.rpartition(".")[2] for name in stored} == {
        "weight",
        "qweight",
        "per_channel_scale",
        "smooth",
    }
    assert "lm_head.weight" in stored
    assert json.loads((tmp_path / "mlu/config.json").read_text())["torch_dtype"] == "float32"
    assert (
        json.loads((tmp_path / "mlu/quantize_config.json").read_text())["quant_mode"]
        == "SmoothQuant"
    )
    tokens = AutoTokenizer.from_pretrained(folder).encode(TEXT.replace("\n\n", "\n").strip())
    inputs = oracle.model.layers[0].input_layernorm(oracle.model.embed_tokens(torch.tensor(tokens)))
    smooth = stored["model.layers.0.self_attn.q_proj.smooth"]
    torch.testing.assert_close(smooth, 1 / inputs.abs().amax(dim=0))


def test_eval_agrees_with_transformers(source):
    """Through the installed command, whose standard output must be the JSON alone."""
    fixtures, (folder, oracle) = Path(__file__).parents[1] / "fixtures", source
    other = shutil.copytree(fixtures / "format-1/per-token", folder.parent / "other")
    for file in folder.glob("tokenizer*"):
        shutil.copy(file, other)
    options = [
        "--text",
        folder.parent / "text.txt",
        "--window",
        "40",
        "--dtype",
        "float32",
        "--json",
    ]
    command = [Path(sys.executable).with_name("vllm-backend"), "eval", other, "--reference", folder]
    result = json.loads(subprocess.check_output(command + options))

    tokens = AutoTokenizer.from_pretrained(folder).encode(TEXT)
    windows = tokens[:40], tokens[40:]
    actual, expected = (
        [oracle_logprobs(model, [*window, 0]) for window in windows]
        for model in (with_stored_int8(other), oracle)
    )

    def perplexity(scores):
        picked = [s[range(len(w) - 1), w[1:]] for s, w in zip(scores, windows, strict=True)]
        return torch.cat(picked).mean().neg().exp().item()

    p, q = torch.cat(expected), torch.cat(actual)
    assert result == {
        "tokens": len(tokens),
        "perplexity": pytest.approx(perplexity(actual), rel=0.01),
        "reference_perplexity": pytest.approx(perplexity(expected), rel=1e-4),
        "mean_kl": pytest.approx((p.exp() * (p - q)).sum(dim=1).mean().item(), rel=0.01),
        "top_token_agreement": pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item()),
    }


def test_a_model_is_no_distance_from_itself(source, run):
    folder, _ = source
    text = "--text", folder.parent / "text.txt"
    table = run("eval", folder, "--reference", folder, "--dtype", "float32", *text).out
    assert re.search(r"Mean KL +0\.00000\nTop-token agreement +100\.0%", table)


def test_eval_refuses_another_vocabulary(source, run, tmp_path):
    save_tiny(tmp_path, "llama", vocab_size=300)
    text = "--text", source[0].parent / "text.txt"
    assert (
        "different vocabularies"
        in run("eval", tmp_path, "--reference", source[0], *text, status=1).err
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{source}", "--replace"], "would delete the float model"),
        (["{source}/config.json"], "is a file"),
        (["{scratch}", "--replace"], "holds no checkpoint"),
        (["{scratch}/out", "--layout", "mlu"], "needs --no-rotation"),
        (["{scratch}/out", "--calibration", "{scratch}/empty"], "empty holds no text"),
        (["{scratch}/out", "--calibration", "{scratch}/absent"], "No such file"),
        (["{scratch}/out", "--keep-float", "*.k_proj"], "run as one linear"),
    ],
)
def test_quantize_refuses(source, run, arguments, message, tmp_path):
    (tmp_path / "empty").touch()
    arguments = [each.format(source=source[0], scratch=tmp_path) for each in arguments]
    assert message in run("quantize", source[0], *arguments, status=1).err.splitlines()[-1]
    assert list(tmp_path.iterdir()) == [tmp_path / "empty"]
