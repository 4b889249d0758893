"""The server's routes for embeddings and reranking, against sentence-transformers."""

import json
from urllib.error import HTTPError

import pytest

from server import serve
from support.checkpoints import EMBEDDER, RERANKER
from support.sentence_models import (
    HELD_OUT,
    NORMALIZE,
    TEXTS,
    WITH_PROMPT,
    copy_of,
    dense,
    difference,
    embedder,
    modules,
    reranker,
    write,
)

QUERY = "How do bees talk?"


def served(model, folder, *flags):
    arguments = [str(model), "--dtype", "float32", "--served-model-name", "model", *flags]
    return serve(arguments, folder / "log")


def refusal(server, path, **request):
    with pytest.raises(HTTPError) as error:
        server.post(path, **request)
    assert error.value.code == 400
    return json.dumps(json.load(error.value)).replace('\\"', '"')


def reranked(server, documents, **options):
    results = server.post("/rerank", query=QUERY, documents=documents, **options)["results"]
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


def test_an_embedders_routes(tmp_path):
    files = modules(dense(768, 64), NORMALIZE, pooling_mode=["max", "mean"], include_prompt=False)
    files["config_sentence_transformers.json"] = WITH_PROMPT | {"similarity_fn_name": "euclidean"}
    model = copy_of(EMBEDDER, tmp_path / "model", files)
    # Given a template, vLLM would make a system message of a named prompt.
    oracle = embedder(write(model, {"chat_template.jinja": "{{ messages }}"}))
    texts, cut = [*TEXTS, HELD_OUT * 200], {"truncate_prompt_tokens": -1}
    expected, passages = oracle.encode(texts), oracle.encode(texts, prompt_name="passage")
    with served(model, tmp_path) as server:
        for path, key in ("/v1/embeddings", "embedding"), ("/pooling", "data"):
            for options, right in ({}, expected), ({"prompt_name": "passage"}, passages):
                data = server.post(path, input=texts, **cut, **options)["data"]
                assert difference([each[key] for each in data], right) < 1e-5
        for options, right in ({}, expected), ({"input_type": "passage"}, passages):
            reply = server.post("/v2/embed", model="model", texts=texts, **options)
            assert difference(reply["embeddings"]["float"], right) < 1e-5
        similarities = oracle.similarity(oracle.encode([QUERY]), expected)[0]
        assert difference(reranked(server, texts, **cut), similarities) < 1e-5

        message = refusal(server, "/v1/embeddings", input=texts)
        assert "Input 4 (counting from 0) is too long" in message
        assert "256 tokens" in message
        assert '"truncate_prompt_tokens": -1' in message
        message = refusal(server, "/v2/embed", model="model", texts=texts, truncate="NONE")
        assert '"truncate": "END"' in message
        assert "Document 4 " in refusal(server, "/rerank", query=QUERY, documents=texts)
        for name in "x", ["query"]:
            assert "no prompt named" in refusal(server, "/pooling", input="Hi", prompt_name=name)
        message = refusal(server, "/v1/embeddings", input=[5, 6], prompt_name="query")
        assert "Only plain texts" in message


@pytest.mark.slow
def test_a_rerankers_routes(tmp_path):
    texts = [*TEXTS, HELD_OUT * 200]
    with served(RERANKER, tmp_path) as server:
        for side in "right", "left":
            oracle = reranker(RERANKER, processor_kwargs={"truncation_side": side})
            expected = oracle.predict([(QUERY, each) for each in texts])
            cut = {"truncate_prompt_tokens": -1, "truncation_side": side}
            assert difference(reranked(server, texts, **cut), expected) < 1e-4
            data = server.post("/score", queries=QUERY, documents=texts, **cut)["data"]
            assert difference([each["score"] for each in data], expected) < 1e-4
        assert "document 4 " in refusal(server, "/rerank", query=QUERY, documents=texts)


@pytest.mark.slow
@pytest.mark.parametrize("model", [EMBEDDER, "sentence-transformers/all-mpnet-base-v2", RERANKER])
def test_a_server_can_truncate_as_sentence_transformers_does(model, tmp_path):
    texts = [*TEXTS, HELD_OUT * 200]
    with served(model, tmp_path, "--additional-config", '{"truncate_inputs": true}') as server:
        if model == RERANKER:
            expected = reranker(model).predict([(QUERY, each) for each in texts])
            assert difference(reranked(server, texts), expected) < 1e-4
        else:
            data = server.post("/v1/embeddings", input=texts)["data"]
            assert difference([x["embedding"] for x in data], embedder(model).encode(texts)) < 1e-5
        whole = {"query": QUERY, "documents": texts, "truncate_prompt_tokens": None}
        assert "too long" in refusal(server, "/rerank", **whole)
