"""Each pre-tokenizer that a GGUF file may name cuts text as llama.cpp's does."""

import json

import pytest
from tokenizers import Tokenizer

from support.gguf_splitting import ALL_TEXTS, CASES_AND_MARKS, RECORDED, WHOLE_WORD, with_splitting
from vllm_backend_models.gguf.model import open_model
from vllm_backend_plugin.weights.sources.gguf.splitting import SPLITTINGS
from vllm_backend_plugin.weights.sources.gguf.tokenizer import write_tokenizer

VOCABULARY = json.loads(RECORDED.read_text(encoding="utf-8"))
IDS = {name: ids for names, ids in VOCABULARY["ids"].items() for name in names.split()}
# Here llama.cpp departs from the model's own tokenizer, which acts as this other one does.
AS_ANOTHER = {
    ("gpt-4o", WHOLE_WORD): "glm4",
    ("youtu", CASES_AND_MARKS): "gpt-4o",
    ("kimi-k2", CASES_AND_MARKS): "gpt-4o",
}


@pytest.mark.parametrize("name", SPLITTINGS)
def test_the_ids_are_those_of_llama_cpp(name, tmp_path):
    write_tokenizer(open_model(with_splitting(tmp_path / "a.gguf", VOCABULARY, name)), tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for index, text in enumerate(ALL_TEXTS):
        assert tokenizer.encode(text).ids == IDS[AS_ANOTHER.get((name, text), name)][index]
