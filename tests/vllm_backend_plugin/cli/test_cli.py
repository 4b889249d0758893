"""`vllm-backend quantize` and `vllm-backend eval`."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer
from vllm import LLM
from vllm.engine.arg_utils import EngineArgs

from support.checkpoints import oracle_logprobs, save_tiny
from support.engines import engine, mean_kl, random_prompts, run_scored
from support.int8_formats import with_stored_int8
from support.plain import FirstChatGlm
from vllm_backend_plugin import cli
from vllm_backend_plugin.system import own_files

TEXT = "The kiln must cool for two days.\n\nOpen it sooner, and the glaze will craze.\n"
WEIGHTS = "model-00001.safetensors"
FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder.parent / "text.txt").write_text(TEXT)
    (folder / "trainer_state.json").write_text("{}")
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
    assert own_files.users_files(out, float_model=None) == []
    edited = shutil.copytree(out, tmp_path / "edited")
    for name in ("chat_template.jinja", "generation_config.json"):
        (edited / name).write_text("Mine")
    assert own_files.users_files(edited, None) == ["chat_template.jinja", "generation_config.json"]
    (out / "trainer_state.json").write_text('{"note": "mine"}')
    assert ": trainer_state.json." in run("quantize", folder, out, "--replace", status=1).err
    (out / "trainer_state.json").write_text("{}")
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
    assert own_files.is_conversion(tmp_path / "mlu")
    assert own_files.users_files(tmp_path / "mlu", float_model=None) == []
    tokens = AutoTokenizer.from_pretrained(folder).encode(TEXT.replace("\n\n", "\n").strip())
    inputs = oracle.model.layers[0].input_layernorm(oracle.model.embed_tokens(torch.tensor(tokens)))
    smooth = stored["model.layers.0.self_attn.q_proj.smooth"]
    torch.testing.assert_close(smooth, 1 / inputs.abs().amax(dim=0))


def test_eval_agrees_with_transformers(source):
    """Through the installed command, whose standard output must be the JSON alone."""
    folder, oracle = source
    other = shutil.copytree(FIXTURES / "format-1/per-token", folder.parent / "other")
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


def test_eval_of_chatglm_6b_on_several_windows(run, tmp_path):
    oracle = FirstChatGlm.save(tmp_path)
    (tmp_path / "text").write_text(TEXT)
    command = "eval", tmp_path, "--reference", tmp_path, "--text", tmp_path / "text", "--json"
    printed = run(*command, "--window", 32, "--dtype", "float32").out
    result = json.loads(printed.splitlines()[-1])  # in this process, vLLM logs there too

    tokens, gmask_and_start = AutoTokenizer.from_pretrained(tmp_path).encode(TEXT), [2, 0]
    windows = [tokens[start : start + 30] + gmask_and_start for start in (0, 30, 60)]
    picked = [oracle_logprobs(oracle, [*w, 5])[range(len(w) - 1), w[1:]] for w in windows]
    assert result["tokens"] == len(tokens) + 6
    assert result["perplexity"] == pytest.approx(
        torch.cat(picked).mean().neg().exp().item(), rel=1e-4
    )
    assert "Use a larger --window" in run(*command, "--window", 2, status=1).err


def test_only_a_refusal_loses_its_traceback(run, monkeypatch):
    monkeypatch.setattr(cli.cache, "run", lambda _: Path("/dev/full").write_text("more"))
    assert run("cache", "list", status=1).err.endswith("device. Make room on that disk.\n")
    monkeypatch.setattr(cli.cache, "run", lambda _: int("a bug"))
    with pytest.raises(ValueError, match="invalid literal"):
        cli.run(["cache", "list"])


@pytest.mark.parametrize("full", ["TMPDIR", "OUT"])
def test_a_full_disk_is_named_before_the_long_work(full, source, run, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill():  # A disk that is really full would need root.
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))

    if full == "TMPDIR":
        before_each_window(monkeypatch, fill)
        message = rf"Cannot keep the reference's logits, 0\.5 MiB, in {tmp_path}: .* set TMPDIR .*"
    else:
        fill()
        message = rf".*needs 0\.6 MiB more for its working files\. Make room in {tmp_path}\."
    try:
        printed = run("quantize", source[0], tmp_path / "out", status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert re.fullmatch(f"error: {message}", printed.splitlines()[-1])
    assert "Calibrating" not in printed
    assert list(tmp_path.iterdir()) == []


def before_each_window(monkeypatch, action):
    generate = LLM.generate

    def act_and_generate(*arguments, **options):
        action()
        return generate(*arguments, **options)

    monkeypatch.setattr(LLM, "generate", act_and_generate)


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if not path.is_dir())


def test_nothing_in_tmpdir_has_a_name_while_a_model_is_measured(source, run, tmp_path, monkeypatch):
    """So a kill at any moment leaves nothing. It is also a model's distance from itself."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder, seen = source[0], []
    text = "--text", folder.parent / "text.txt"
    before_each_window(monkeypatch, lambda: seen.append(files_in(tmp_path)))
    table = run("eval", folder, "--reference", folder, "--dtype", "float32", *text).out
    assert len(seen) >= 2
    assert not any(seen)
    assert re.search(r"Mean KL +0\.00000\nTop-token agreement +100\.0%", table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "stage", "stop"),
    [
        (["quantize", "{model}", "{out}"], "Measuring", signal.SIGKILL),
        (
            ["eval", "{model}", "--reference", "{model}", "--text", __file__],
            "Scoring the model",
            signal.SIGTERM,
        ),
    ],
)
def test_a_kill_leaves_nothing_in_tmpdir(source, arguments, stage, stop, tmp_path):
    (tmpdir := tmp_path / "tmp").mkdir()
    filled = [each.format(model=source[0], out=tmp_path / "out") for each in arguments]
    interrupt(filled, stage, stop, TMPDIR=str(tmpdir))
    assert files_in(tmpdir) == []


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_an_interrupted_conversion_loses_nothing(source, stop, run, tmp_path):
    folder, out = source[0], earlier_checkpoint(source[0], tmp_path / "out")
    before = contents(folder), contents(out)
    arguments = "quantize", folder, out, "--bits", "4", "--replace"
    interrupt(arguments, "Quantizing", stop)
    assert (contents(folder), contents(out)) == before
    run(*arguments)
    assert list(tmp_path.iterdir()) == [out]
    assert contents(out) != before[1]


def interrupt(arguments, stage, stop, **variables):
    command = [Path(sys.executable).with_name("vllm-backend"), *arguments]
    environment = os.environ | variables
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as process:
        printed = b""
        while stage.encode() not in printed and (more := process.stderr.read1()):
            printed += more
        process.send_signal(stop)
    assert process.returncode in (-stop, 128 + stop), printed.decode()


def test_a_model_that_reshapes_its_tensors_at_loading_is_refused(run, tmp_path):
    save_tiny(tmp_path, "bloom")
    printed = run("quantize", tmp_path, tmp_path / "out", "--calibration-tokens", 64, status=1)
    assert "Serve this model without --quantization" in printed.err


def test_eval_refuses_another_vocabulary(source, run, tmp_path):
    save_tiny(tmp_path, "llama", vocab_size=300)
    text = "--text", source[0].parent / "text.txt"
    assert (
        "different vocabularies"
        in run("eval", tmp_path, "--reference", source[0], *text, status=1).err
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def earlier_checkpoint(source, out, name="format-2/per-token"):
    """Returns a released checkpoint, with the files that it would have copied from `source`."""
    shutil.copytree(FIXTURES / name, out)
    for file in source.glob("[tg]*.json"):
        shutil.copy(file, out)
    return out


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["per-token", "per-tensor"])
def test_an_earlier_releases_checkpoint_is_known_for_ours(source, version, name, tmp_path):
    out = earlier_checkpoint(source[0], tmp_path / "out", f"format-{version}/{name}")
    assert own_files.is_conversion(out)
    assert own_files.users_files(out, source[0]) == []


@pytest.mark.parametrize(
    "name",
    [
        "notes.docx",
        "notes.txt",
        "scores.json",
        "serve.py",
        ".env",
        "model.safetensors",
        "runs/1",
        "model-00099.safetensors",
    ],
)
def test_replace_spares_the_users_files(source, run, name, tmp_path):
    out = earlier_checkpoint(source[0], tmp_path / "out")
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("Mine")
    before = contents(tmp_path)
    printed = run("quantize", source[0], out, "--replace", status=1).err
    assert f"more than its checkpoint: {name.removesuffix('/1')}. Move that out" in printed
    assert contents(tmp_path) == before


def test_replace_spares_an_edit_in_a_checkpoint_with_no_digests(source, run, tmp_path):
    out = earlier_checkpoint(source[0], tmp_path / "out")
    (out / "chat_template.jinja").write_text("Mine")
    printed = run("quantize", source[0], out, "--replace", status=1).err
    assert "more than its checkpoint: chat_template.jinja." in printed
    assert (out / "chat_template.jinja").read_text() == "Mine"


@pytest.mark.parametrize("other", ["{source}", "{fixtures}/compressed-tensors/w8a8"])
def test_replace_spares_a_model_that_it_did_not_write(source, run, other, tmp_path):
    out = shutil.copytree(other.format(source=source[0], fixtures=FIXTURES), tmp_path / "out")
    before = contents(tmp_path)
    printed = run("quantize", source[0], out, "--replace", status=1).err
    assert "holds no checkpoint that this command wrote" in printed
    assert contents(tmp_path) == before


def test_replace_spares_a_file_that_arrives_during_the_conversion(
    source, run, tmp_path, monkeypatch
):
    out = earlier_checkpoint(source[0], tmp_path / "out", "format-1/per-token")
    before = contents(out) | {out / "notes.txt": b"Mine"}
    before_each_window(monkeypatch, lambda: (out / "notes.txt").write_text("Mine"))
    printed = run("quantize", source[0], out, "--replace", "--calibration-tokens", 8, status=1)
    assert "more than its checkpoint: notes.txt." in printed.err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{source}", "--replace"], "would delete the float model"),
        (["{source}/config.json"], "is a file"),
        (["{scratch}", "--replace"], "holds no checkpoint"),
        (["{scratch}/out", "--layout", "mlu"], "needs --no-rotation"),
        (["{scratch}/out", "--wide-rotation", "--bits", "4"], "goes with neither"),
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
