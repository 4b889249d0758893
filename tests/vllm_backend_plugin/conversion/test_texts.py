import json
import os
import random
import tracemalloc
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support.checkpoints import save_tokenizer
from vllm_backend_plugin.conversion.evaluation import text_records, texts
from vllm_backend_plugin.conversion.evaluation.texts import Text

CHAT = [{"role": "user", "content": "Größe?"}, {"role": "assistant", "content": [{"text": "大"}]}]
FILES = {
    "plain.txt": "Première ligne.\nSecond line, 日本語.\n",
    "records.jsonl": json.dumps({"text": "One\u2028line", "id": 7}, ensure_ascii=False)
    + f"\n{json.dumps({'messages': CHAT})}\n",
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return AutoTokenizer.from_pretrained(folder)


def read(path, data, **options):
    path.write_bytes(data)
    return Text.read(path, **options)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", "\n\n", " \r\n \t\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(name, encoding, newline, tmp_path):
    clean = read(tmp_path / name, FILES[name].encode())
    saved = f"\n{FILES[name]}".replace("\n", newline).encode(encoding)
    assert read(tmp_path / name, saved) == clean


def test_windows(tokenizer, tmp_path):
    text = read(tmp_path / "misnamed.txt", FILES["records.jsonl"].encode())
    assert tokenizer.batch_decode(text.windows(tokenizer, 100, 100)) == [
        "One\u2028line",
        "Größe?\n\n大",
    ]
    assert list(map(len, text.windows(tokenizer, 4, 15))) == [4, 4, 2, 4, 1]


def test_each_window_begins_as_the_text_does(tokenizer, tmp_path):
    windows = read(tmp_path / "a.txt", b"<s>abcde").windows(tokenizer, 3, 100)
    assert tokenizer.batch_decode(windows) == ["<s>ab", "<s>cd", "<s>e"]


def test_the_chat_template_is_used(tokenizer, tmp_path, monkeypatch):
    text = read(tmp_path / "chat.jsonl", json.dumps({"messages": CHAT}).encode())
    monkeypatch.setattr(
        tokenizer, "chat_template", "{% for m in messages %}{{ m.role }}{% endfor %}"
    )
    assert tokenizer.batch_decode(text.windows(tokenizer, 100, 100)) == ["userassistant"]
    monkeypatch.setattr(tokenizer, "chat_template", "{{ raise_exception('No users') }}")
    with pytest.raises(ValueError, match=r"refuses a chat in .*chat\.jsonl: No users"):
        text.windows(tokenizer, 100, 100)


def turns(*said, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in said]


QUESTION = ("user", "Add them.\n\n1 and 2"), ("assistant", "3")
SHAREGPT = turns(("human", "Add them.\n\n1 and 2"), ("gpt", "3"), keys=("from", "value"))
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
FORMS = [
    ({"text": "A [passage], {whole}.", "messages": None}, "A [passage], {whole}."),
    ({"messages": turns(*QUESTION)}, turns(*QUESTION)),
    ({"messages": [{"role": "user", "value": "Hi"}]}, turns(("user", "Hi"))),
    ({"messages": [*turns(QUESTION[0]), CALL]}, turns(QUESTION[0], ("assistant", ""))),
    ({"id": "a", "conversations": SHAREGPT}, turns(*QUESTION)),
    ({"system": "Be brief.", "conversations": SHAREGPT}, turns(("system", "Be brief."), *QUESTION)),
    ({"instruction": "Add them.", "input": "1 and 2", "output": "3"}, turns(*QUESTION)),
    ({"instruction": "Add them.", "context": "1 and 2", "response": "3"}, turns(*QUESTION)),
    (
        {"instruction": "Hi", "input": "", "output": "Ho"},
        turns(("user", "Hi"), ("assistant", "Ho")),
    ),
]
LAYOUTS = {
    "lines": lambda records: "\n".join(map(json.dumps, records)),
    "array": json.dumps,
    "indented array": lambda records: json.dumps(records, indent=2),
    "indented records": lambda records: "".join(json.dumps(r, indent=2) for r in records),
    "joined files": lambda records: "".join(f"\ufeff{json.dumps([r])}\n" for r in records),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["set.json", "set.txt"])
def test_records_in_the_forms_of_public_data_sets(layout, name, tmp_path):
    given, expected = zip(*FORMS, strict=True)
    assert read(tmp_path / name, LAYOUTS[layout](given).encode()).records == list(expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_may_end_anywhere_in_a_record(layout, tmp_path, monkeypatch):
    generator = random.Random(0)
    passages = ["a" + "".join(generator.choices('é𝄞"\\\n ,]}', k=n)) for n in range(40)]
    records = [{"n": -1.5e-7, "kept": True, "text": each, "more": [None]} for each in passages]
    for size in range(1, 30):
        monkeypatch.setattr(texts, "_BLOCK_CHARACTERS", size)
        assert read(tmp_path / "a.json", LAYOUTS[layout](records).encode()).records == passages


def test_plain_text_may_begin_with_a_bracket(tmp_path):
    assert read(tmp_path / "a.txt", b"[1] A note.").records == ["[1] A note."]


def test_a_pipe_is_read():
    output, entry = os.pipe()
    with open(output, "rb"):  # noqa: PTH123
        os.write(entry, b'{"text": "a"}')
        os.close(entry)
        assert Text.read(Path(f"/dev/fd/{output}")).records == ["a"]


@pytest.mark.parametrize(
    ("start", "repeated", "end"),
    [
        ("", "The kiln must cool.\n", ""),
        ("", "The kiln must cool. ", ""),
        ("", '{"text": "The kiln must cool."}\n', ""),
        ("[", '{"text": "The kiln must cool."},', '{"text": "a"}]'),
        ("[", '\n {\n  "text": "The kiln must cool."\n },', '{"text": "a"}]'),
    ],
)
def test_only_the_start_of_a_large_file_is_read(start, repeated, end, tokenizer, tmp_path):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    small = read(tmp_path / "small", (start + repeated * 1000 + end).encode())
    (large := tmp_path / "large").write_text(start + repeated * ((63 << 20) // len(repeated)) + end)
    before = bytes_read()
    tracemalloc.start()
    try:
        text = Text.read(large, most_tokens=8192)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        large.unlink()
    assert bytes_read() - before < 1 << 20
    assert peak < 8 << 20
    assert text.windows(tokenizer, 512, 8192) == small.windows(tokenizer, 512, 8192)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "holds no text"),
        ("a.txt", b"\xef\xbb\xbf\r\n \r\n", "holds no text"),
        ("a.jsonl", b'{"text": " "}', "holds no text"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": ""}]}', "holds no text"),
        ("a.json", b"[]", "holds no text"),
        ("a.txt", "café".encode("cp1252"), "is not Unicode text.*saved as UTF-8"),
        ("a.txt", "Привет, мир".encode("utf-16-le"), "is not text.*saved as UTF-8"),
        ("a.txt", "Привет, мир".encode("utf-16-be"), "is not text"),
        ("a.jsonl", b'{"text": "\\udc00"}', "line 1: Invalid JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: Invalid JSON"),
        ("a.json", b'[\n{\n"text": "a"\n},\n{\n"text" "b"}]', "line 6: Invalid JSON"),
        ("a.jsonl", b'{"prompt": "a"}', "line 1: It has no value under any of .* A record must be"),
        ("a.json", b"[1, 2]", "line 1: It has no value under any of"),
        ("a.jsonl", b'{"text": null}', "line 1: It has no value under any of messages, text"),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"messages": [{"role": "user", "parts": ["Hi"]}]}',
            'line 2: In messages.0: the turn has no "content"',
        ),
        ("a.jsonl", b'{"instruction": "a", "answer": "b"}', "line 1: In output: Field required"),
        ("a.jsonl", b'{"text": "%b"}' % (b"x" * 100_000), "line 1: The record is longer than"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_file_that_cannot_be_used_is_named(name, data, message, tmp_path, monkeypatch):
    monkeypatch.setattr(text_records, "MOST_RECORD_CHARACTERS", 1000)
    with pytest.raises(ValueError, match=f"{name},? {message}"):
        read(tmp_path / name, data)
