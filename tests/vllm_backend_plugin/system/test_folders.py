import os
import signal
import subprocess
import sys

import pytest

from vllm_backend_plugin.system import folders

KILLED_WRITER = """
import os, pathlib, signal, sys
from vllm_backend_plugin.system import folders

folder, renames_left = pathlib.Path(sys.argv[1]), int(sys.argv[2])

def die_at_a_rename(event, _):
    global renames_left
    if event == "os.rename" and (renames_left := renames_left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die_at_a_rename)
with folders.locked(folder, print):
    folders.write_whole(folder, lambda partial: (partial / "new").touch(), replace=True)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/old").touch()
    return tmp_path / "out"


@pytest.mark.parametrize("renames", [0, 1])
def test_a_kill_loses_nothing(folder, renames):
    status = subprocess.call([sys.executable, "-B", "-c", KILLED_WRITER, folder, str(renames)])
    assert status == -signal.SIGKILL
    assert folders.unfinished(folder.parent) == [folder]
    with folders.locked(folder, pytest.fail):
        assert os.listdir(folder) == ["old"]  # noqa: PTH208
        folders.write_whole(folder, lambda partial: (partial / "newer").touch(), replace=True)
    assert list(folder.parent.rglob("*")) == [folder, folder / "newer"]


def test_a_full_disk_loses_nothing(folder):
    def fill(partial):
        (partial / "weights").symlink_to("/dev/full")
        (partial / "weights").write_text("int8")

    with pytest.raises(OSError, match="No space left"), folders.locked(folder, pytest.fail):
        folders.write_whole(folder, fill, replace=True)
    assert list(folder.parent.rglob("*")) == [folder, folder / "old"]


def test_a_folder_is_replaced_only_on_request(folder):
    with pytest.raises(OSError, match="not empty"), folders.locked(folder, pytest.fail):
        folders.write_whole(folder, lambda partial: (partial / "new").touch())
    assert list(folder.parent.rglob("*")) == [folder, folder / "old"]
