"""The README's command, on SmolLM2-135M-Instruct, with the real OpenAI client."""

import json
import math
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm.engine.arg_utils import EngineArgs

from server import serve
from support.checkpoints import SMOLLM, oracle_logprobs
from support.generated_requests import A, check_response, draw_request
from vllm_backend_plugin.weights.plan import plan_of

TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    empty = tmp_path_factory.mktemp("server")
    environment = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_SERVER_DEV_MODE": "1",
        "PATH": str(empty),  # no compiler
        "CUDA_VISIBLE_DEVICES": "",  # makes vLLM think that Triton works
    }
    with serve(
        [SMOLLM, "--quantization", "smoothquant", *TOOLS], empty / "log", environment
    ) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def post(server):
    """Sends what the OpenAI client would not, such as NaN and lone surrogates."""
    headers = {"Content-Type": "application/json"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=120, trust_env=False) as http:
        yield lambda path, body=None: http.post(path, content=json.dumps(body or {}))


@pytest.fixture
def serves_on(post):
    """The server must still give the answer that it gave before the test."""

    def answer():
        request = {"prompt": "The sea is", "max_tokens": 2, "seed": 0, "logprobs": 1}
        return post("/v1/completions", request).raise_for_status().json()["choices"]

    before = answer()
    yield
    assert answer() == before


def test_start_up_shows_progress_and_what_runs(server, backend):
    log = server.log.read_text()
    assert "Calibrating: 100%" in log
    assert backend.table() in log
    assert re.search(
        r"LlamaForCausalLM runs on the fused decoder\. Weights: SmoothQuant, in 8 bits\. "
        rf"KV cache: up to [\d.]+ GiB in bfloat16\. Threads: \d+, on {backend.name} ",
        log,
    )
    assert "Transformers" not in log


def test_chat_streamed_and_whole(client):
    request = {"model": SMOLLM, "messages": QUESTION, "temperature": 0, "max_tokens": 20}
    whole = client.chat.completions.create(**request).choices[0].message.content
    chunks = list(client.chat.completions.create(**request, stream=True))
    assert "Paris" in whole
    assert len(chunks) > 3
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole


def test_concurrent_sampled_requests_equal_serial_ones(client):
    def complete(seed):
        answer = client.completions.create(
            model=SMOLLM,
            prompt="Once upon a time" + ", long ago" * seed,
            seed=seed,
            top_p=0.9,
            logprobs=1,
            extra_body={"top_k": 40, "min_p": 0.01},
        )
        return answer.choices[0].text, answer.choices[0].logprobs.token_logprobs

    with ThreadPoolExecutor(8) as clients:
        together = list(clients.map(complete, range(8)))
    assert together == list(map(complete, range(8)))


def test_int8_scores_a_text_as_float32_does(client):
    text = (
        "A lighthouse keeper's day began at dusk. He climbed the stairs, trimmed the wick, wound "
        "the clockwork that turned the lens, and wrote the weather in a book that nobody read. "
        "When electricity came, most keepers were sent ashore, and their houses were sold."
    )
    tokens = AutoTokenizer.from_pretrained(SMOLLM).encode(text)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    expected = oracle_logprobs(model, tokens).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]

    answer = client.completions.create(
        model=SMOLLM, prompt=tokens, max_tokens=0, echo=True, logprobs=0
    )

    errors = torch.tensor(answer.choices[0].logprobs.token_logprobs[1:]) - expected
    # KL is half the mean squared error over tokens drawn from the model; a text's are rarer.
    assert 0 < errors.square().mean().sqrt() < 1.5 * math.sqrt(2 * 0.004)


def test_json_schemas_and_tool_calls(client):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    request = {"model": SMOLLM, "messages": QUESTION, "temperature": 0, "max_tokens": 60}
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    answer = client.chat.completions.create(**request, response_format=wanted)
    assert json.loads(answer.choices[0].message.content) == {"city": "Paris"}

    tool = {
        "type": "function",
        "function": {"name": "show_map", "parameters": schema, "strict": True},
    }
    chosen = {"type": "function", "function": {"name": "show_map"}}
    answer = client.chat.completions.create(**request, tools=[tool], tool_choice=chosen)
    (call,) = answer.choices[0].message.tool_calls
    assert call.function.name == "show_map"
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")


def test_several_choices_beams_and_metrics(client, server):
    request = {"model": SMOLLM, "prompt": "The sea is", "max_tokens": 6, "n": 3}
    sampled = client.completions.create(**request, seed=1, presence_penalty=1, stop=["."])
    beams = client.completions.create(**request, extra_body={"use_beam_search": True})
    assert [len({each.text for each in r.choices}) for r in (sampled, beams)] == [3, 3]
    assert server.metric("vllm:generation_tokens_total") > 18


@pytest.mark.slow
def test_vllms_own_benchmark(server):
    command = [Path(sys.executable).with_name("vllm"), "bench", "serve", "--base-url", server.url]
    sizes = ["--num-prompts", "8", "--random-input-len", "32", "--random-output-len", "8"]
    printed = subprocess.check_output([*command, "--model", SMOLLM, *sizes], text=True)
    assert re.search(r"Successful requests: +8\b", printed)


@pytest.mark.parametrize(
    "fault",
    [
        {"prompt": [10**6]},
        {"prompt": [-1]},
        {"prompt": [5] * 9000},
        {"logit_bias": {"1000000": 1}},
        {"extra_body": {"allowed_token_ids": [10**6]}},
        {"extra_body": {"stop_token_ids": [10**6], "min_tokens": 1}},
        {"logit_bias": {str(token): 1 for token in range(5000)}},
        {"extra_body": {"allowed_token_ids": list(range(5000))}},
        {"extra_body": {"stop_token_ids": list(range(5000)), "min_tokens": 1}},
        {"extra_body": {"bad_words": [f"w{i}" for i in range(3000)]}},
        {"extra_body": {"structured_outputs": {"regex": "(("}}},
        {"extra_body": {"repetition_penalty": 1e39}},
        {"extra_body": {"prompt_embeds": "AAAA"}},
        {"extra_body": {"top_k": 2**70}},
        {"extra_body": {"length_penalty": 2}},
        {"extra_body": {"guided_regex": "a"}},
        {"extra_body": {"structured_outputs": {"json": {"$ref": "#"}}}},
        {"extra_body": {"vllm_xargs": {"kv_transfer_params": "a"}}},
    ],
    ids=lambda fault: "+".join(fault.get("extra_body", fault)),
)
def test_a_bad_request_does_not_harm_the_server(client, fault):
    with pytest.raises(openai.BadRequestError):
        client.completions.create(**{"model": SMOLLM, "prompt": "Hi"} | fault)
    assert client.completions.create(
        model=SMOLLM, prompt="Hi", max_tokens=1
    ).usage.completion_tokens


def test_a_response_that_was_not_stored_says_why(client):
    request = {"model": SMOLLM, "input": "Hello", "max_output_tokens": 2}
    first = client.responses.create(**request, store=True)
    with pytest.raises(openai.NotFoundError, match="VLLM_ENABLE_RESPONSES_API_STORE=1"):
        client.responses.create(**request, previous_response_id=first.id)


def test_a_reply_tells_how_much_of_its_prompt_was_cached(client):
    def cached():
        usage = client.completions.create(model=SMOLLM, prompt=[17] * 70, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached()] == [0, 64]


@pytest.mark.usefixtures("serves_on")
def test_several_choices_from_the_largest_seed(client):
    def texts(**options):
        answer = client.completions.create(model=SMOLLM, prompt="a", max_tokens=4, **options)
        return [each.text for each in answer.choices]

    assert texts(n=2, seed=2**63 - 1) == texts(seed=2**63 - 1) + texts(seed=-(2**63))


@pytest.mark.usefixtures("serves_on")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("rule", [{"bad_words": ["a"]}, {"structured_outputs": {"regex": "ab"}}])
def test_a_conflict_is_named(post, rule, stream):
    request = {"prompt": "a", "allowed_token_ids": [A], "n": 2, "stream": stream}
    response = post("/v1/completions", request | rule)
    assert response.status_code == (200 if stream else 400)
    assert re.search(r'"code": ?400', response.text)
    assert f"ruled out by allowed_token_ids and {next(iter(rule))}." in response.text


@pytest.mark.parametrize(
    "option",
    [
        {"bad_words": ["a"]},
        {"structured_outputs": {"regex": "a+"}},
        {"stop": "."},
        {"stop_token_ids": [5]},
        {"min_tokens": 2},
        {"logit_bias": {5: 100}},
        {"repetition_penalty": 2},
        {"presence_penalty": 1},
        {"top_k": 1},
        {"top_p": 0.5},
        {"temperature": 0.5},
        {"prompt_logprobs": 1},
    ],
    ids=lambda option: next(iter(option)),
)
def test_beam_search_refuses_what_it_cannot_obey(post, option):
    prompts = {"completions": {"prompt": "a"}, "chat/completions": {"messages": QUESTION}}
    for route, prompt in prompts.items():
        request = {"use_beam_search": True, "n": 2, "max_tokens": 2} | prompt | option
        response = post(f"/v1/{route}", request)
        assert response.status_code == 400
        (name,), error = option, response.json()["error"]
        # vLLM 0.36 refuses one of them itself.
        pattern = rf"Beam search cannot obey {name}\.|`{name}` is not supported with beam search"
        assert re.match(pattern, error["message"])


@pytest.mark.usefixtures("serves_on")
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/sleep", {}),
        ("/sleep?level=2", {}),
        ("/release_kv_cache_memory", {}),
        ("/collective_rpc", {"method": "sleep"}),
        ("/weight_checker", {"action": "reset"}),
        ("/init_weight_transfer_engine", {"init_info": {}}),
        ("/start_weight_update", {}),
        ("/finish_weight_update", {}),
        ("/scale_elastic_ep", {"new_data_parallel_size": 2}),
    ],
)
def test_memory_and_weights_stay(post, path, body):
    response = post(path, body)
    assert response.status_code == 400
    assert "vllm-backend-plugin does not support" in response.json()["error"]["message"]


@pytest.mark.usefixtures("serves_on")
@pytest.mark.parametrize(
    ("pause", "resume"), [("/sleep?level=0", "/wake_up"), ("/pause", "/resume")]
)
def test_a_paused_server_resumes(post, server, pause, resume):
    post(pause).raise_for_status()
    assert json.loads(server.get("/is_paused")) == {"is_paused": True}
    assert post("/release_kv_cache_memory").status_code == 400
    for path in ("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache", resume):
        post(path).raise_for_status()


@pytest.mark.usefixtures("serves_on")
def test_generated_requests_are_answered_rightly_or_refused(post):
    """REQUEST_SEEDS=5000 makes it a long search."""
    tokenizer, faults = AutoTokenizer.from_pretrained(SMOLLM), []

    def is_answered(seed):
        route, body = draw_request(seed)
        try:
            return check_response(body, post(f"/v1/{route}", body), tokenizer)
        except (AssertionError, httpx.HTTPError) as fault:
            faults.append(f"Seed {seed}, {route} {body!a:.600}: {fault!a:.400}")
            return False

    seeds = range(int(os.environ.get("REQUEST_SEEDS", "150")))
    with ThreadPoolExecutor(8) as clients:
        answered = sum(clients.map(is_answered, seeds))
    assert not faults, "\n".join(faults)
    assert answered > 0.4 * len(seeds)


def test_the_next_start_skips_the_conversion(server, plugin_log, vllm_cache):
    config = EngineArgs(SMOLLM, quantization="smoothquant").create_engine_config()
    entry = str(plan_of(config.load_config).conversion)
    assert entry.startswith(str(vllm_cache))
    assert entry in server.log.read_text()
    assert entry in plugin_log.text
    assert "Quantizing" not in plugin_log.text


def test_only_one_gloo_thread_polls_while_idle(server):
    tasks = (Path(f"/proc/{process.pid}/task") for process in server.processes())
    names = [name.read_text().strip() for task in tasks for name in task.glob("*/comm")]
    assert names.count("gloo_tcp_loop") == 1


def test_sigterm_leaves_nothing_behind(server):
    """The last test of this server."""
    assert server.leftovers_after_sigterm() == []
    assert server.process.returncode == 0
    assert "force killing" not in server.log.read_text()
