"""The manual's requests give what it shows, and its links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import sklearn.datasets

from server import serve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDES = ["chat", "embeddings", "images-and-speech", "formats", "deploying", "moving"]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.S | re.M)
ADDRESS = re.compile(r"http://127\.0\.0\.1:\d+")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    def exists(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not exists(*link)] == []


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds the files that the guides name."""
    shutil.copy(Path(sklearn.datasets.__file__).parent / "images/flower.jpg", tmp_path)
    shutil.copy(ROOT / "vllm_backend_plugin/conversion/speech/held_out.ogg", tmp_path / "talk.ogg")
    shutil.copy(ROOT / "tests/support/held_out.txt", tmp_path / "my.txt")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return tmp_path


def arguments_of(command):
    """Leaves out the address, which `serve` chooses."""
    return shlex.split(re.sub(r"^vllm serve|\\\n|--(host|port) \S+", "", command))


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_gives_what_it_shows(guide, folder, capsys):
    """Runs each script, and each command whose output is shown, in which … stands for any text.

    A request goes to the server that the page last named.
    """
    blocks = BLOCK.findall((ROOT / f"docs/{guide}.md").read_text())
    named, server, names, shown = None, None, {}, 0
    with ExitStack() as servers:
        for (kind, code), (next_kind, output) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
            if code.startswith("vllm serve"):
                servers.close()
                named, server = code, None
            elif kind == "python" or (kind, next_kind) == ("sh", "text"):
                if ADDRESS.search(code):
                    log = folder / "log"
                    server = server or servers.enter_context(serve(arguments_of(named), log))
                    code = ADDRESS.sub(server.url, code)
                if kind == "python":
                    exec(code, names)
                else:
                    print(subprocess.check_output(["sh", "-ec", code], text=True))
                printed = capsys.readouterr().out.strip()
                if next_kind == "text":
                    pattern = ".*".join(map(re.escape, output.strip().split("…")))
                    assert re.fullmatch(pattern, printed, re.S), f"{code}\ngave:\n{printed}"
                    shown += 1
            else:
                assert not code.startswith("curl"), f"Show what this gives:\n{code}"
    assert shown
