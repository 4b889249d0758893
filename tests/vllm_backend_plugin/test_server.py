"""The README's command, on SmolLM2-135M-Instruct, with the real OpenAI client."""

import json
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm.engine.arg_utils import EngineArgs

from server import serve
from support.checkpoints import SMOLLM, oracle_logprobs

TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    empty = tmp_path_factory.mktemp("server")
    environment = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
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


def test_start_up_shows_progress_and_what_runs(server, backend):
    log = server.log.read_text()
    assert "Calibrating: 100%" in log
    assert backend.table() in log
    assert "LlamaForCausalLM runs on the fused decoder" in log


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
    ],
    ids=lambda fault: "+".join(fault.get("extra_body", fault)),
)
def test_a_bad_request_does_not_harm_the_server(client, fault):
    with pytest.raises(openai.BadRequestError):
        client.completions.create(**{"model": SMOLLM, "prompt": "Hi"} | fault)
    assert client.completions.create(
        model=SMOLLM, prompt="Hi", max_tokens=1
    ).usage.completion_tokens


def test_the_next_start_skips_the_conversion(server, plugin_log, vllm_cache):
    config = EngineArgs(SMOLLM, quantization="smoothquant").create_engine_config()
    entry = config.load_config.model_loader_extra_config["entry"]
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
