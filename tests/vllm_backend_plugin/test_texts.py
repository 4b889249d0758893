import json

import pytest
from transformers import AutoTokenizer

from support.checkpoints import save_tokenizer
from vllm_backend_plugin import texts
from vllm_backend_plugin.texts import Text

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


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "holds no text"),
        ("a.txt", b"\xef\xbb\xbf\r\n \r\n", "holds no text"),
        ("a.jsonl", b'{"text": " "}', "holds no text"),
        ("a.txt", "café".encode("cp1252"), "is not Unicode text.*Save it as UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: Invalid JSON"),
        ("a.jsonl", b'{"prompt": "a"}', "line 1: It has another form. Each line must be"),
        ("a.txt", b"x" * 2000, "is larger than"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(name, data, message, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "MOST_BYTES", 1000)
    with pytest.raises(ValueError, match=f"{name},? {message}"):
        read(tmp_path / name, data)
