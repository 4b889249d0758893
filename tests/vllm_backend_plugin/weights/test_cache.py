import multiprocessing
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from vllm_backend_errors import RefusalError
from vllm_backend_plugin import cli
from vllm_backend_plugin.weights.cache import Key, digests, entries, is_known, keys, provide

MIB = 1 << 20


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "home"


@pytest.fixture
def model(tmp_path):
    def make(name="model", size=100):
        (tmp_path / name).write_bytes(name.encode().ljust(size))
        return tmp_path / name

    return make


def key(file, kind="packed", settings=None):
    return Key(kind, file.name, file, [file], settings=settings)


def write(folder):
    (folder / "weights").write_text("whole")


@contextmanager
def server(key):
    """Another process, which serves a copy of the source from the cache."""
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe()

    def run():
        theirs.send(provide(key, lambda folder: shutil.copy(key.source, folder / "weights")))
        theirs.recv()

    (process := forking.Process(target=run)).start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def served_once(key):
    with server(key) as entry:
        return entry


def test_the_entry_follows_every_byte_and_the_settings(model):
    file = model(size=8 * MIB)
    first, status = key(file).entry_name(), file.stat()
    assert first.startswith("model-packed-")
    assert key(file).entry_name() == first != key(file, settings={"alpha": 0.8}).entry_name()
    names = {first}
    for place in (0, 5000, 3 * MIB + 77_777, 8 * MIB - 1):
        with file.open("r+b") as data:
            data.seek(place)
            data.write(b"!")
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        names.add(key(file).entry_name())
    assert len(names) == 5


def test_an_unchanged_file_is_not_read_again(model, monkeypatch):
    monkeypatch.setattr(digests, "_is_in_memory", lambda _: False)  # Some hosts' /tmp is.

    def bytes_read():
        before = psutil.Process().io_counters().read_chars
        provide(key(file), write)
        return psutil.Process().io_counters().read_chars - before

    file = model(size=8 * MIB)
    assert not is_known(key(file))
    assert bytes_read() >= 8 * MIB
    assert is_known(key(file))
    assert bytes_read() < MIB // 16


def test_the_codes_version_follows_the_code(tmp_path, monkeypatch):
    own = keys._own_files()
    mattering = {"blocks.py", "rounding.py", "tables.json", "calibration.jsonl", "int4.py"}
    assert mattering <= {file.name for file in own}
    assert any(file.suffix == ".so" for file in own)
    copies = [Path(shutil.copy(file, tmp_path / str(place))) for place, file in enumerate(own)]
    before = keys.code_version()
    monkeypatch.setattr(keys, "_own_files", lambda: copies)
    assert keys.code_version.__wrapped__() == before
    copies[-1].write_text("mended")
    assert keys.code_version.__wrapped__() != before


def age(days):
    for entry in entries():
        os.utime(entry, (time.time() - days * 24 * 3600,) * 2)


@pytest.fixture(params=["model", "code"])
def change(request, monkeypatch):
    if request.param == "model":
        return lambda file: file.write_text("edited")
    return lambda _: monkeypatch.setattr(keys, "code_version", lambda: "later")


def test_what_is_superseded_goes_once_nobody_serves_it(change, model):
    file, other = model(), served_once(key(model("other")))
    with server(key(file)) as old:
        change(file)
        new = served_once(key(file))
        assert (new / "weights").read_bytes() == file.read_bytes()
        assert len({old, new, other}) == len(entries()) == 3
    assert served_once(key(file)) == new
    assert set(entries()) == {new, other}


def test_a_superseded_conversion_waits_a_week_and_takes_its_packed_weights(change, model):
    old = served_once(key(file := model(), "converted"))
    packed = served_once(key(old / "checksums.json"))
    change(file)
    new = served_once(key(file, "converted"))
    assert set(entries()) == {old, packed, new}
    age(days=8)
    served_once(key(file, "converted"))
    assert entries() == [new]


def test_two_models_that_take_turns_at_one_path_keep_their_conversions(model):
    file, made = model(), []
    for text in "abab":
        file.write_text(text)
        made.append(served_once(key(file, "converted")).stat().st_ino)
        age(days=4)
    assert made[:2] == made[2:]
    assert len(entries()) == 2


def test_a_conversion_is_known_after_its_files_inode_changes(model):
    served_once(key(file := model(), "converted"))
    file.unlink()
    assert is_known(key(model(), "converted"))
    assert not is_known(key(other := model("other"), "converted"))
    assert key(other).needs_reading()


def test_an_edit_through_a_mapping_in_tmpfs_is_noticed():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        weights = np.memmap(file.name, mode="w+", shape=4096)
        before = key(Path(file.name)).entry_name()
        weights[100] += 1
        assert key(Path(file.name)).entry_name() != before


def test_other_settings_supersede_nothing(model):
    file = model()
    both = {served_once(key(file, "converted", {"bits": bits})) for bits in (4, 8)}
    assert set(entries()) == both
    assert len(both) == 2


def test_a_copy_shares_the_entry_which_names_both(model, tmp_path, capsys):
    entry = served_once(key(file := model()))
    copy = Path(shutil.copy(file, tmp_path / "copy"))
    assert served_once(key(copy)) == entry
    copy.unlink()
    assert cli.run(["cache", "list"]) == 0
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert lines[0].endswith(str(entry))
    assert lines[1:3] == [f"from {file}", f"from {copy} (gone)"]
    assert len(lines) == 4


def test_a_deleted_models_entries_go_after_a_week_but_not_its_conversion(model):
    file, other = model(), model("other")
    packed, converted = (served_once(key(file, kind)) for kind in ("packed", "converted"))
    file.unlink()
    kept = served_once(key(other))
    assert set(entries()) == {packed, converted, kept}
    age(days=8)
    served_once(key(other))
    assert set(entries()) == {converted, kept}


def test_the_limit_takes_the_least_recently_used_and_conversions_last(model, monkeypatch):
    monkeypatch.setenv("VBP_CACHE_GIB", str(3.5 / 1024))
    conversion = served_once(key(model("costly", MIB), "converted"))
    a, b, c, d = (key(model(name, MIB)) for name in "abcd")
    first, _ = served_once(a), served_once(b)
    served_once(a)
    third = served_once(c)
    assert set(entries()) == {conversion, first, third}

    monkeypatch.setenv("VBP_CACHE_GIB", "0")
    with server(a):
        fourth = served_once(d)
        assert set(entries()) == {first, fourth}

    monkeypatch.setenv("VBP_CACHE_GIB", "lots")
    with pytest.raises(RefusalError, match="VBP_CACHE_GIB is 'lots'"):
        provide(b, pytest.fail)


def test_nobody_else_can_read_any_of_it_at_any_time(model, home):
    def fill(folder):
        assert not folder.stat().st_mode & 0o077
        (folder / "part").mkdir()
        write(folder / "part")

    provide(key(model()), fill)
    made = list(home.rglob("*"))
    assert len(made) > 6
    assert [path for path in made if path.stat().st_mode & 0o077] == []


def test_an_earlier_releases_entries_go_and_other_folders_stay(model, home):
    for name in ("old-packed-0123456789abcdef", "mine", ".killed-0123456789abcdef.partial"):
        (home / "smoothquant" / name).mkdir(parents=True)
    entry = provide(key(model()), write)
    assert {path.name for path in entry.parent.iterdir()} == {entry.name, "mine", ".digests"}


def test_a_model_that_changes_while_it_is_read_leaves_no_entry(model):
    file = model()
    with pytest.raises(RefusalError, match="changed while it was being read"):
        provide(key(file), lambda _: file.write_text("edited"))
    assert entries() == []


def test_starts_at_the_same_time_share_one_conversion(model):
    conversions = []

    def convert(folder):
        conversions.append(folder)
        time.sleep(0.2)
        write(folder)

    with ThreadPoolExecutor(3) as servers:
        made = list(servers.map(provide, [key(model())] * 3, [convert] * 3))
    assert [(entry / "weights").read_text() for entry in made] == ["whole"] * 3
    assert len(conversions) == 1


@pytest.mark.parametrize("file", ["weights", "checksums.json"])
@pytest.mark.parametrize("damage", ["whale", "", None])
def test_a_damaged_entry_is_made_again(file, damage, model, plugin_log):
    entry = provide(wanted := key(model()), write)
    (entry / file).unlink() if damage is None else (entry / file).write_text(damage)
    assert (provide(wanted, write) / "weights").read_text() == "whole"
    assert f"{entry} is damaged" in plugin_log.text
    assert provide(wanted, pytest.fail) == entry


def test_a_full_disk_leaves_nothing_and_names_the_remedy(model, home):
    def fill(folder):
        (folder / "weights").symlink_to("/dev/full")
        write(folder)

    with pytest.raises(RefusalError, match=r"No space left.*Set VLLM_CACHE_ROOT"):
        provide(key(model()), fill)
    assert [path.name for path in (home / "smoothquant").iterdir()] == [".digests"]


def test_a_home_that_cannot_be_written_gives_way_to_a_private_folder(model, home, plugin_log):
    home.touch()  # not even root can make a folder in a file
    entry = provide(wanted := key(model()), write)
    assert f"it goes in {entry.parent}" in plugin_log.text
    assert provide(wanted, pytest.fail) == entry

    entry.parent.chmod(0o777)
    with pytest.raises(RefusalError, match="Set VLLM_CACHE_ROOT"):
        provide(wanted, pytest.fail)


def test_clear_takes_a_prefix_and_leaves_what_is_being_served(model, capsys):
    first, second = (served_once(key(model(name))) for name in ("first", "second"))
    (first.parent / ".killed.partial").mkdir()
    assert cli.run(["cache", "clear", "sec"]) == 0
    assert str(second) in capsys.readouterr().out
    assert entries() == [first]
    with server(key(model("third"))) as third:
        (first.parent / ".killed.partial").mkdir()
        assert cli.run(["cache", "clear"]) == 0
        assert f"Kept {third}" in capsys.readouterr().out
        assert {path.name for path in first.parent.iterdir()} == {third.name, ".digests"}
