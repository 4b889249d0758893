"""The recipe for tool calls, run as docs/requests.md gives it."""

import re
import shlex
from pathlib import Path

import pytest

from server import serve

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_the_recipe(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/requests.md").read_text()
    command, script = (
        re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("sh", "python")
    )
    program, verb, *arguments = shlex.split(command.replace("\\\n", ""))
    assert (program, verb) == ("vllm", "serve")
    assert "http://localhost:8000" in script

    monkeypatch.chdir(ROOT)
    with serve(arguments, tmp_path / "log", {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as server:
        exec(script.replace("http://localhost:8000", server.url), names := {})

    (call,) = names["reply"].tool_calls
    assert (call.function.name, call.function.arguments) == ("get_temperature", '{"city": "Rome"}')
    answer = capsys.readouterr().out
    assert re.search(r"Rome.* 24\b", answer), answer
    assert "{" not in answer
