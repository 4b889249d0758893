"""Puts a checkpoint's prompt before each text that is to be embedded."""

from dataclasses import replace
from typing import Any

from vllm.exceptions import VLLMValidationError

from vllm_backend_plugin.patches.upstream_fixes.pooling.tokenizers import (
    may_be_truncated,
    restore_ending,
    with_usual_side,
)
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.weights.sources.sentence_transformers.pipeline import (
    PROMPT_LENGTH,
    ChatFormat,
    Inputs,
    Pipeline,
    pipeline_of,
)

PROMPT_PATCHES = PatchSet(
    "vLLM leaves out a checkpoint's default prompt, pools a prompt that is to be left out, and "
    "uses the chat template where sentence-transformers does not, and not where it does."
)
PROMPT_NAME = "prompt_name"
_EMBEDDER = "vllm.entrypoints.pooling.embed.io_processor.EmbedIOProcessor"


@PROMPT_PATCHES.wraps(f"{_EMBEDDER}.create_pooling_params")
def _note_prompt_name(original: Method, self: Any, request: Any) -> Any:
    params = original(self, request)
    if (name := getattr(request, PROMPT_NAME, None)) is not None:
        params.extra_kwargs = {PROMPT_NAME: name}
    return params


@PROMPT_PATCHES.wraps(f"{_EMBEDDER}._get_request_factory_cohere_online")
def _take_input_type_as_name(original: Method, self: Any, ctx: Any) -> Any:
    request = ctx.request
    only_texts = request.images is None and request.inputs is None
    # vLLM obeys a config's task_instructions, which come before sentence-transformers' prompts.
    is_ours = not self._load_task_instructions(self.model_config.hf_config)
    if is_ours and pipeline_of(self.model_config) and only_texts and request.input_type is not None:
        ctx.pooling_params.extra_kwargs = {PROMPT_NAME: request.input_type}
        ctx.request = request.model_copy(update={"input_type": None})
    return original(self, ctx)


@PROMPT_PATCHES.wraps("vllm.entrypoints.pooling.base.io_processor.PoolingIOProcessor.render")
def _render(original: Method, self: Any, render_params: dict[str, Any]) -> Any:
    pipeline, params = pipeline_of(self.model_config), render_params["params"].clone()
    name = (params.extra_kwargs or {}).get(PROMPT_NAME)
    if not (pipeline and pipeline.embedding and params.task == "embed"):
        _refuse_name(name, "This model has no prompts.")
        return original(self, render_params)
    if pipeline.embedding.pooling.needs_every_token:
        params.skip_reading_prefix_cache = True
    tokenizing = with_usual_side(render_params["tok_params"], self.model_config)
    request = render_params | {"params": params, "tok_params": tokenizing}
    if not _is_text(request.get("prompts")):
        _refuse_name(name, "Only plain texts take a prompt.")
        return original(self, request)
    prompt = _choose_prompt(pipeline.inputs, name)
    if chat := pipeline.inputs.chat:
        return _render_as_chat(original, self, request, prompt, chat)
    return _render_after_prompt(original, self, request, prompt, pipeline)


def _is_text(given: Any) -> bool:
    """Tells whether an input is plain text. Token ids, chats and images get no prompt."""
    has_text = isinstance(given, dict) and isinstance(given.get("prompt"), str)
    return has_text and "prompt_token_ids" not in given and not given.get("multi_modal_data")


def _refuse_name(name: Any, cause: str) -> None:
    if name is not None:
        raise VLLMValidationError(f"{cause} Leave out {PROMPT_NAME}.", parameter=PROMPT_NAME)


def _choose_prompt(inputs: Inputs, name: Any) -> str:
    if name is None:
        return inputs.default_prompt
    if not isinstance(name, str) or name not in inputs.prompts:
        raise VLLMValidationError(
            f"The model has no prompt named {name!r}. Use one of: {', '.join(inputs.prompts)}."
        )
    return inputs.prompts[name]


def _with_text(request: dict[str, Any], text: str) -> dict[str, Any]:
    return request | {"prompts": request["prompts"] | {"prompt": text}}


def _render_after_prompt(
    render: Method, processor: Any, request: dict[str, Any], prompt: str, pipeline: Pipeline
) -> Any:
    rendered = render(processor, _with_text(request, prompt + request["prompts"]["prompt"]))
    if prompt and pipeline.embedding and not pipeline.embedding.pooling.include_prompt:
        tokenizer, special = processor.renderer.tokenizer, request["tok_params"].add_special_tokens
        tokens = tokenizer.encode(prompt, add_special_tokens=special)
        # A closing token, such as [SEP], follows the text and not the prompt.
        length = len(tokens) - any(each in tokenizer.all_special_ids for each in tokens[-1:])
        if length >= len(rendered["prompts"]["prompt_token_ids"]):
            raise VLLMValidationError(
                f"The model pools only what follows the {length} tokens of its prompt, and nothing "
                "does. Send a longer text, or truncate it less."
            )
        params = rendered["params"]
        params.extra_kwargs = (params.extra_kwargs or {}) | {PROMPT_LENGTH: length}
    return rendered


def _render_as_chat(
    render: Method, processor: Any, request: dict[str, Any], prompt: str, chat: ChatFormat
) -> Any:
    from vllm.renderers.hf import safe_apply_chat_template

    tokenizer, options = processor.renderer.tokenizer, dict(chat.options)
    restores = options.pop("restore_suffix", True)

    def as_chat(text: str) -> str:
        turns = [("system", prompt)] * bool(prompt) + [("user", text)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": said}] if chat.structured else said}
            for role, said in turns
        ]
        return safe_apply_chat_template(
            processor.model_config, tokenizer, messages, tokenize=False, **options
        )

    tokenizing = replace(request["tok_params"], add_special_tokens=False)
    request = _with_text(request, as_chat(request["prompts"]["prompt"]))
    rendered = render(processor, request | {"tok_params": tokenizing})
    tokens = rendered["prompts"]["prompt_token_ids"]
    if restores and may_be_truncated(tokens, tokenizing):
        samples = (tokenizer.encode(as_chat(each), add_special_tokens=False) for each in "01")
        restore_ending(tokens, *samples)
    return rendered
