"""Requests with values at and past their limits, and what a right answer to each must satisfy."""

import json
import math
import random
import re
from collections import defaultdict
from functools import cache
from typing import NamedTuple


class Model(NamedTuple):
    rows: int
    """The tokenizer may have fewer tokens."""
    context: int
    end: int
    a: int
    b: int
    """These two are the tokens of "a" and "b"."""


SMOLLM2 = Model(49152, 8192, end=2, a=81, b=82)
A = SMOLLM2.a
HUGE = [2**31 - 1, 2**31, 2**63 - 1, 2**63, 2**70, -(2**31) - 1, -(2**70)]
NOT_FINITE = [math.nan, math.inf, -math.inf, 1e39, 1e308]
NO_TEXT = ["", "\ud800", "\0"]
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {}}}


@cache
def _options(model):
    """For each route's options, values that are within their limits, and values that may be not."""
    (rows, context, end, a, b), last = model, model.rows - 1
    no_tokens = [[-1], [rows], [a, 2**31], [2**70]]
    common = {
        "max_tokens": ([1, 2, 9], [0, -1, context + 1, *HUGE]),
        "min_tokens": ([0, 1, 4], [-1, context, *HUGE]),
        "n": ([1, 2, 3], [0, -1, 16385, *HUGE]),
        "seed": ([0, -1, -2, 2**63 - 1, -(2**63)], [1.5, *HUGE]),
        "temperature": ([0, 1e-300, 1e-5, 0.7, 2], [-1e-9, 2.1, *NOT_FINITE]),
        "top_k": ([-1, 0, 1, rows, rows + 1, 2**63], [-2, *HUGE]),
        "top_p": ([1e-300, 1e-9, 0.5, 1], [0, 1.1, *NOT_FINITE]),
        "min_p": ([0, 1e-300, 0.5, 1], [-0.1, 1.1, *NOT_FINITE]),
        "presence_penalty": ([-2, 2], [2.1, *NOT_FINITE]),
        "frequency_penalty": ([-2, 2], [-2.1, *NOT_FINITE]),
        "repetition_penalty": ([2e-30, 0.5, 9e29], [0, 1e-300, *NOT_FINITE]),
        "logit_bias": (
            [{a: 100}, {end: 100}, {last: 1e308, 0: -math.inf}, dict.fromkeys(range(1024), -100)],
            [{a: math.nan}, {"a": 1}, {rows: 1}, {-1: 1}, dict.fromkeys(range(1025), 1)],
        ),
        "allowed_token_ids": (
            [[a], [a, b], [a, a, end], [end], [0, last], list(range(1024))],
            [[], list(range(1025)), *no_tokens],
        ),
        "bad_words": (
            [["a"], ["a", "b"], ["aba", "The", "Paris"], ["<|im_end|>"], ["語"]],
            [[" "], [f"w{i}" for i in range(3000)], ["a " * 3000], *([each] for each in NO_TEXT)],
        ),
        "stop": (["a", [" ", "e"], ["x" * 5000]], [list("abcdefghij") * 9, *NO_TEXT]),
        "stop_token_ids": ([[a], [0, last], list(range(112))], [list(range(129)), *no_tokens]),
        "structured_outputs": (
            [{"regex": "ab"}, {"regex": "a+"}, {"regex": "[0-9]{2}"}, {"choice": ["a", "bb"]}],
            [
                *({"regex": each} for each in ["((", r"[^\s\S]", r"(a)\1", *NO_TEXT]),
                *({"choice": each} for each in [[], [""], ["\ud800"]]),
                *({"json": each} for each in ["{", "false", {"enum": []}, {"const": 2**70}]),
                *({"grammar": each} for each in ["root ::= root", "root ::= other"]),
                {"json": {"$ref": "#"}},
                {},
            ],
        ),
        "response_format": ([{"type": "text"}], [{"type": "json_object"}, {"type": "json_schema"}]),
        "prompt_logprobs": ([0, 20], [-1, -2, 21, *HUGE]),
        "logprob_token_ids": (
            [[a], [last, last, 0], list(range(256))],
            [list(range(257)), *no_tokens],
        ),
        "truncate_prompt_tokens": ([-1, 1, 2], [0, -2, *HUGE]),
        "repetition_detection": (
            [
                {"max_pattern_size": 2, "min_count": 2},
                {"max_pattern_size": 2**62, "min_count": 2**62},
            ],
            [{"max_pattern_size": 1}, {"max_pattern_size": 2**70, "min_count": 2}],
        ),
        "use_beam_search": ([True], [2]),
        "length_penalty": ([1], [0, -2, 1e3, -1e3, *NOT_FINITE]),
        "ignore_eos": ([True], [2]),
        "echo": ([True], [2]),
        "include_stop_str_in_output": ([True], [2]),
        "skip_special_tokens": ([False], [2]),
        "stream_interval": ([1, 3, 2**63 - 1], [0, *HUGE]),
        "priority": ([0], [-1, *HUGE]),
        "cache_salt": (["s", "s" * 128], ["s" * 1025, *NO_TEXT]),
        "request_id": (["same"], NO_TEXT),
        "session_id": (["same"], NO_TEXT),
        "thinking_token_budget": ([-1], [0, *HUGE]),
        "routed_experts_prompt_start": ([0, 1], HUGE),
        "vllm_xargs": ([{"a": 1}], [{"a": 2**70}, {"a": "\ud800"}, {"kv_transfer_params": "a"}]),
        "kv_transfer_params": ([{}], [{"a": 2**70}, {"do_remote_prefill": True}]),
    }
    return {
        "completions": common
        | {
            "prompt": (
                ["a", [0], [last, end], ["a", "語 b"], [[a], [b, b]], "\0"],
                [[], [[]], [""], [a] * context, *no_tokens, *NO_TEXT],
            ),
            "logprobs": ([0, 1, 20], [-1, -2, 21, rows + 1, *HUGE]),
        },
        "chat/completions": common
        | {
            "messages": (
                [[{"role": "user", "content": each}] for each in ["", "語", "<|im_end|>"]],
                [[], [{"role": "user"}], [{"role": "user", "content": "\ud800"}]],
            ),
            "top_logprobs": ([0, 1, 20], [-1, -2, 21, rows + 1, *HUGE]),
            "tools": ([[{"type": "function", "function": TOOL}]], [[], [{"type": "function"}]]),
            "tool_choice": (
                ["none"],
                ["required", {"type": "function", "function": {"name": "g"}}],
            ),
        },
    }


# These act on one another, so they are drawn more often than the rest.
CONSTRAINTS = ["allowed_token_ids", "bad_words", "structured_outputs", "min_tokens", "n"]


def draw_request(seed, model=SMOLLM2):
    """Returns a route under /v1, and a body."""
    draw = random.Random(seed)
    route = draw.choice(list(_options(model)))
    options, chat = _options(model)[route], route != "completions"
    body = {"max_tokens": 4, "return_token_ids": True, "stream": draw.random() < 0.3}
    body |= {"messages": [{"role": "user", "content": "Hi"}]} if chat else {"prompt": "The sea"}
    names = draw.sample(list(options), draw.randint(1, 5))
    names += draw.sample([*CONSTRAINTS, "top_logprobs" if chat else "logprobs"], draw.randint(0, 3))
    body |= {name: draw.choice(options[name][0]) for name in names}
    if draw.random() < 0.4:
        body[names[0]] = draw.choice(options[names[0]][1])
    if "logprob_token_ids" in body:
        body.setdefault("top_logprobs" if chat else "logprobs", 1)
    if "top_logprobs" in body:
        body["logprobs"] = True
    # Without a seed of its own, a failure could not be repeated.
    return route, {"seed": seed} | body


def _finite(text):
    number = float(text)
    assert math.isfinite(number), text
    return number


def read_events(body, response):
    """Returns a stream's events or the one answer, or None for a refusal with a message."""
    texts = [response.text]
    if response.is_success and body["stream"]:
        *texts, end = re.findall(r"^data: (.*)$", response.text, re.MULTILINE)
        assert end == "[DONE]"
    events = [json.loads(each, parse_float=_finite, parse_constant=_finite) for each in texts]
    if error := events[-1].get("error"):
        assert 400 <= error["code"] < 500, error
        assert error["message"].strip()
        assert response.status_code == error["code"] or body["stream"]
        return None
    assert response.is_success, response.text
    return events


def check_response(body, response, tokenizer, model=SMOLLM2):
    """Returns whether the request was answered. If not, it was refused with a message."""
    if (events := read_events(body, response)) is None:
        return False
    pieces = defaultdict(list)
    for choice in (each for event in events for each in event["choices"]):
        pieces[choice["index"]].append(choice)
    prompt = body.get("prompt", "")
    prompts = 1 if isinstance(prompt, str) or isinstance(prompt[0], int) else len(prompt)
    choices = prompts * body.get("n", 1)
    if body.get("use_beam_search") and "allowed_token_ids" in body:  # there may be too few ways
        assert 0 < len(pieces) <= choices
    else:
        assert sorted(pieces) == list(range(choices))
    room = model.context - len(events[0].get("prompt_token_ids") or ())  # Images take much of it.
    if not (body.get("echo") and body["max_tokens"] == 0):  # which only scores the prompt
        for each in pieces.values():
            _check_choice(body, each, tokenizer, model, room)
    return True


def _check_choice(body, pieces, tokenizer, model, room):
    tokens = [token for piece in pieces for token in piece.get("token_ids") or ()]
    finish, stopped_by = pieces[-1]["finish_reason"], pieces[-1].get("stop_reason")
    grammar = body.get("structured_outputs")
    constrained = grammar or "response_format" in body or "tools" in body

    assert finish in ("length", "stop", "repetition", "tool_calls")
    assert len(tokens) == min(body["max_tokens"], room) or (
        finish != "length" and len(tokens) < body["max_tokens"]
    )
    assert len(tokens) >= body.get("min_tokens", 0) or constrained
    assert set(tokens) <= set(body.get("allowed_token_ids", range(model.rows)))
    stops = {*body.get("stop_token_ids", ()), *([] if body.get("ignore_eos") else [model.end])}
    assert not stops & set(tokens[:-1])
    for word in body.get("bad_words", ()):
        banned = tokenizer.encode(word, add_special_tokens=False)
        assert all(tokens[start : start + len(banned)] != banned for start in range(len(tokens)))
    if (stop := body.get("stop")) and not body.get("min_tokens"):
        before = tokenizer.decode(tokens[:-1], skip_special_tokens=True)
        assert not any(each in before for each in ([stop] if isinstance(stop, str) else stop))
    if grammar and tokens[-1] == model.end and stopped_by is None and not body.get("ignore_eos"):
        pattern = grammar.get("regex", "|".join(grammar.get("choice", [".*"])))
        assert re.fullmatch(pattern, tokenizer.decode(tokens[:-1]), re.DOTALL)
    if body.get("logprobs") is not None:
        _check_logprobs(body, [piece["logprobs"] for piece in pieces if piece["logprobs"]], tokens)


def _check_logprobs(body, pieces, tokens):
    if "messages" in body:
        steps = [step for piece in pieces for step in piece["content"]]
        own = [step["logprob"] for step in steps]
        tops = [[each["logprob"] for each in step["top_logprobs"]] for step in steps]
        least = most = body["top_logprobs"]
    else:
        own = [each for piece in pieces for each in piece["token_logprobs"]]
        tops = [list((top or {}).values()) for piece in pieces for top in piece["top_logprobs"]]
        if body.get("echo"):
            own, tops = own[-len(tokens) :], tops[-len(tokens) :]
        # The keys are texts, which several tokens may share, and the sampled one is added.
        least, most = min(body["logprobs"], 1), body["logprobs"] + 1
    if chosen := body.get("logprob_token_ids"):
        least, most = 1, len(chosen) + 1
    assert len(own) == len(tops) == len(tokens)
    assert all(each <= 0 for each in own)
    for top in tops:
        assert least <= len(top) <= most
        assert sum(map(math.exp, top)) <= 1.001
