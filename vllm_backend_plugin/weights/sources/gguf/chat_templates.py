"""A GGUF model's chat templates. A file may hold only the name of one built into llama.cpp."""

import json
import re

from vllm_backend_models.gguf.model import GgufModel

_KEY = "tokenizer.chat_template"
_MARKUP = re.compile(r"\{[{%]")

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def _early_mistral(before: str, after: str, answer: str = "message.content") -> str:
    """Builds an early Mistral template, with spaces `before` and `after` its [INST] marks.

    A system message is part of the user's turn.
    """
    return (
        "{% for message in messages %}"
        "{% if loop.first or loop.previtem.role not in ['system', 'user'] %}"
        f"{before}[INST]{after}"
        "{% endif %}"
        "{% if message.role == 'system' %}{{ message.content + '\\n\\n' }}"
        "{% elif message.role == 'user' %}{{ message.content }}"
        f"{before}[/INST]"
        f"{{% else %}}{after}{{{{ {answer} }}}}</s>"
        "{% endif %}{% endfor %}"
    )


def _later_mistral(after: str) -> str:
    content = after + "{{ message.content }}"
    return (
        "{% for message in messages %}"
        f"{{% if message.role == 'system' %}}[SYSTEM_PROMPT]{content}[/SYSTEM_PROMPT]"
        f"{{% elif message.role == 'user' %}}[INST]{content}[/INST]"
        f"{{% else %}}{content}</s>"
        "{% endif %}{% endfor %}"
    )


# These are the names that llama.cpp's converter writes, and the one that its server takes.
_NAMED = {
    "chatml": _CHATML,
    "mistral-v1": _early_mistral(" ", " "),
    "mistral-v3": _early_mistral("", " ", "message.content | trim"),
    "mistral-v3-tekken": _early_mistral("", ""),
    "mistral-v7": _later_mistral(" "),
    "mistral-v7-tekken": _later_mistral(""),
}


def chat_templates(model: GgufModel, adds_bos: bool) -> str | list[dict[str, str]] | None:
    """Returns the model's chat templates as transformers keeps them in tokenizer_config.json."""
    stored = {
        key.removeprefix(_KEY)[1:] or "default": model.setting(key, str)
        for key in model.metadata
        if f"{key}.".startswith(f"{_KEY}.")
    }
    templates = [
        {"name": name, "template": text if _MARKUP.search(text) else _by_name(text, adds_bos)}
        for name, text in stored.items()
        if text
    ]
    if not templates and _is_ollama_chat_model(model):
        return _refusing("Ollama keeps this model's chat template outside its file, and in Go")
    return templates[0]["template"] if len(templates) == 1 else templates or None


def _is_ollama_chat_model(model: GgufModel) -> bool:
    is_blob = model.path.name.startswith("sha256-")
    return is_blob and f"{model.architecture}.pooling_type" not in model.metadata


def _by_name(name: str, adds_bos: bool) -> str:
    """Returns a named template. An unknown one refuses each chat, so completions still work."""
    if name not in _NAMED:
        return _refusing(f"The GGUF file's chat template is only the name {name[:40]}")
    no_tools = _refusing(f"The GGUF file's chat template, {name}, has no place for tools")
    return (
        f"{{% if tools or messages | selectattr('tool_calls') | list %}}{no_tools}{{% endif %}}"
        f"{'{{ bos_token }}' * adds_bos}{_NAMED[name]}"
    )


def _refusing(cause: str) -> str:
    message = f"{cause}. Serve it with --chat-template, or name the original model in --tokenizer."
    return f"{{{{ raise_exception({json.dumps(message)}) }}}}"
