"""A chat template is stopped when it takes too much, and otherwise renders what it always did."""

import tracemalloc

import pytest
from jinja2 import Environment, TemplateError
from transformers.utils.chat_template_utils import render_jinja_template
from vllm.exceptions import VLLMValidationError
from vllm.plugins import load_general_plugins
from vllm.renderers import ChatParams
from vllm.renderers.hf import _resolve_chat_template_kwargs

from support.engines import engine
from support.gguf_models import CHAT, fixture, rewritten
from vllm_backend_errors import RefusalError
from vllm_backend_plugin.patches.upstream_fixes import template_bounds


def repeated(first, step, last="ns.x"):
    return (
        f"{{% set ns = namespace(x={first}) %}}"
        f"{{% for _ in range(40) %}}{step}{{% endfor %}}{{{{ {last} }}}}"
    )


DOUBLING = repeated("'ab'", "{% set ns.x = ns.x + ns.x %}")
LOOPS = "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
COSTLY = [
    DOUBLING,
    LOOPS,
    repeated("'ab'", "{% set ns.x = ns.x ~ ns.x %}"),
    repeated("'ab'", "{% set x %}{{ ns.x }}{{ ns.x }}{% endset %}{% set ns.x = x %}"),
    repeated("'aa'", "{% set ns.x = ns.x.replace('a', ns.x) %}"),
    repeated("'aa'", "{% set ns.x = ns.x | join(ns.x) %}"),
    repeated("'ab'", "{% set ns.x = '%s%s' % (ns.x, ns.x) %}"),
    repeated("['a' * 9999]", "{% set ns.x = ns.x + ns.x %}"),
    repeated("'ab'", "{% set ns.x = [ns.x, ns.x] %}"),
    repeated("3", "{% set ns.x = ns.x * ns.x %}"),
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% set r = range(99999) %}{% for _ in r %}{% for _ in r if false %}{% endfor %}{% endfor %}",
    "{% for _ in range(99999) %}{{ 'a' * 99999 }}{% endfor %}",
    "{{ 'a' * 99999999999 }}",
    "{% macro f(s, n) %}{{ f(s + 'b', n - 1) if n }}{% endmacro %}{{ f('a' * 9999999, 40) }}",
    "{% set s = 'a' * 9999999 %}{{ (" + " ~ ".join("s" * 40) + ") | length }}",
    "{{ 9 ** (9 ** 12) }}",
    "{{ 'a' | center(99999999999) }}",
    "{{ 'a'.ljust(99999999999) }}",
    "{{ '{:99999999999}'.format(1) }}",
    "{{ messages | tojson(indent=99999999999) }}",
]
EVERY_CONSTRUCT = """
{%- macro mark(text, end='!') %}<{{ text }}{{ caller() if caller else end }}>{% endmacro %}
{%- set ns = namespace(seen=[], text='') %}
{%- for m in messages[::-1] if m.role in ['user', 'tool'] %}
{%- set ns.seen = ns.seen + [(m.role, loop.length)] %}{% set ns.text = ns.text ~ m.content %}
{%- if loop.index0 % 2 == 1 %}{% continue %}{% endif %}{{ mark(m.content.replace('l', 'L')) }}
{%- else %}none{% endfor %}
{%- for role, n in ns.seen %}{{ '%s:%3d' % (role, n) }}{{ '{}-'.format(n) * 2 }}{% endfor %}
{%- call mark('a') %}b{% endcall %}{% filter upper | trim %} c {% endfilter %}
{%- set block | indent(2, true) %}d{% endset %}{{ block }}{{ 2 ** 3 + 0.5 * -1 }}
{{- messages | map(attribute='role') | join(', ') }}{{ {'k': ns.text} }}{{ missing | default('e') }}
{%- for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}
"""


@pytest.fixture(autouse=True)
def bounded(monkeypatch):
    load_general_plugins()
    monkeypatch.setattr(template_bounds, "_SECONDS", 0.2)


def rendered(template, messages=CHAT):
    return render_jinja_template([messages], chat_template=template)[0][0]


@pytest.mark.parametrize("template", COSTLY)
def test_a_costly_template_is_stopped(template):
    tracemalloc.start()
    try:
        _resolve_chat_template_kwargs(template)  # It folds constants.
        with pytest.raises(TemplateError, match=r"more (time|memory) .* --chat-template"):
            rendered(template)
        assert tracemalloc.get_traced_memory()[1] < 128 << 20
    finally:
        tracemalloc.stop()


def test_every_construct_renders_as_in_plain_jinja():
    plain = Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    chat = CHAT * 3
    assert rendered(EVERY_CONSTRUCT, chat) == plain.from_string(EVERY_CONSTRUCT).render(
        messages=chat
    )


def test_a_long_chat_may_be_gathered_in_one_string():
    template = (
        "{% set ns = namespace(x='') %}{% for m in messages %}"
        "{% set ns.x = ns.x + m.role + m.content %}{% endfor %}{{ ns.x }}"
    )
    chat = [{"role": "user", "content": "a" * 2000}] * 500
    assert rendered(template, chat) == ("user" + "a" * 2000) * 500


def test_a_start_and_a_request_are_refused(tmp_path):
    on_demand = f"{{% if messages | length > 1 %}}{LOOPS}{{% endif %}}{{{{ messages[0].content }}}}"
    settings = {"tokenizer.chat_template": on_demand}
    with engine(rewritten(fixture("mistral"), tmp_path / "model.gguf", settings)) as llm:
        with pytest.raises(VLLMValidationError, match="takes more time"):
            llm.chat(CHAT * 2, use_tqdm=False)
        assert llm.chat(CHAT, use_tqdm=False)[0].prompt == CHAT[0]["content"]
        with pytest.raises(RefusalError, match="takes more memory"):
            llm.renderer.warmup(ChatParams(chat_template=DOUBLING))
