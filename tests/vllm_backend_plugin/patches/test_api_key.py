"""`--api-key`, on a real reranker, since most of its routes lie outside /v1."""

import httpx
import pytest

from server import launch, serve

KEY, WRONG = "a secret", "a guess"
PAIR = {"query": "How do bees talk?", "documents": ["Bees dance."]}
HEADERS = {"authorization": "Bearer {}", "x-api-key": "{}"}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    arguments = ["cross-encoder/ms-marco-MiniLM-L6-v2", "--api-key", KEY]
    arguments += ["--allowed-origins", '["http://127.0.0.1"]']
    log = tmp_path_factory.mktemp("server") / "log"
    with (
        serve(arguments, log, {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):
        yield client


def test_only_probes_need_no_key(http):
    routes = http.get("/openapi.json", headers={"authorization": f"Bearer {KEY}"}).json()["paths"]
    assert {"/rerank", "/score", "/tokenize", "/invocations"} <= routes.keys()
    answered = {
        path
        for path, methods in routes.items()
        for method in methods
        if http.request(method, path, json=PAIR).status_code != 401
    }
    assert answered == {"/health", "/ping", "/load", "/metrics", "/version"}


@pytest.mark.parametrize("header", HEADERS)
def test_either_header_takes_it(http, header):
    def status(key):
        return http.post("/v1/rerank", json=PAIR, headers={header: HEADERS[header].format(key)})

    assert [status(key).status_code for key in (KEY, WRONG)] == [200, 401]


def test_a_browsers_preflight_needs_no_key(http):
    headers = {"origin": "http://127.0.0.1", "access-control-request-method": "POST"}
    assert http.options("/rerank", headers=headers).status_code == 200


@pytest.mark.slow
def test_a_key_that_grpc_would_ignore_is_refused(tmp_path):
    with launch(["any-model", "--grpc", "--api-key", KEY], tmp_path / "log") as server:
        assert server.process.wait(timeout=120) == 1
    assert "checks no API key" in server.log.read_text().splitlines()[-1]
