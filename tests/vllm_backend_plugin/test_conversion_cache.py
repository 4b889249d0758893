import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from vllm_backend_plugin.quantization.cache import entry_path, fill_once


def test_the_entry_follows_the_source_and_the_settings(tmp_path):
    weights = tmp_path / "weights"
    weights.write_text("old")
    first = entry_path("org/model", [weights], {"alpha": 0.5})
    assert first.name.startswith("model-")
    assert entry_path("org/model", [weights], {"alpha": 0.5}) == first
    assert entry_path("org/model", [weights], {"alpha": 0.8}) != first
    written = weights.stat().st_mtime_ns
    weights.write_text("new")
    os.utime(weights, ns=(written, written))
    assert entry_path("org/model", [weights], {"alpha": 0.5}) != first


def test_starts_at_the_same_time_share_one_conversion(tmp_path):
    entry, conversions = tmp_path / "entry", []

    def convert(folder):
        conversions.append(folder)
        time.sleep(0.2)
        (folder / "weights").write_text("whole")

    def start(_):
        fill_once(entry, convert)
        return (entry / "weights").read_text()

    with ThreadPoolExecutor(3) as servers:
        assert list(servers.map(start, range(3))) == ["whole"] * 3
    assert len(conversions) == 1


def test_an_unfinished_conversion_leaves_nothing(tmp_path):
    entry = tmp_path / "entry"

    def fail(folder):
        (folder / "half").touch()
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        fill_once(entry, fail)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]

    (tmp_path / "entry.partial/left by a kill").mkdir(parents=True)
    fill_once(entry, lambda folder: (folder / "weights").touch())
    assert [path.name for path in entry.iterdir()] == ["weights"]


def test_a_cache_that_cannot_be_written_names_the_remedy(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RuntimeError, match="Set VLLM_CACHE_ROOT"):
        fill_once(tmp_path / "file/cache/entry", lambda folder: None)
