"""Says which of a batch's inputs is refused, and how to truncate one that is too long."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace
from typing import Any

from vllm.exceptions import VLLMValidationError

from vllm_backend_plugin.patching import Method, PatchSet

NAMING_PATCHES = PatchSet(
    "vLLM refuses a whole batch for one input, and says neither which, nor how to truncate it."
)
_POOLING = "vllm.entrypoints.pooling"


@NAMING_PATCHES.wraps(f"{_POOLING}.base.serving.PoolingBaseServing._preprocessing")
async def _name_inputs_online(original: Method, self: Any, io_processor: Any, ctx: Any) -> None:
    is_cohere = "truncate" in type(ctx.request).model_fields
    field = '"truncate": "END"' if is_cohere else '"truncate_prompt_tokens": -1'
    indexes = count()

    async def render(index: int, request: Any, *args: Any) -> Any:
        with _naming_input(index, ctx.n_queries, request, f"put {field} in the request"):
            return await io_processor.render_async(request, *args)

    naming = SimpleNamespace(
        get_request_factory_online=io_processor.get_request_factory_online,
        render_async=lambda *args: render(next(indexes), *args),
    )
    await original(self, naming, ctx)


@NAMING_PATCHES.wraps(f"{_POOLING}.offline.PoolingOfflineMixin._run_tiling_engine")
def _name_inputs_offline(
    original: Method, self: Any, io_processor: Any, request_factory: Any, *args: Any, **kwargs: Any
) -> Any:
    def render(numbered: tuple[int, Any]) -> Any:
        index, request = numbered
        remedy = 'pass tokenization_kwargs={"truncate_prompt_tokens": -1}'
        with _naming_input(index, None, request, remedy):
            return io_processor.render(request)

    naming = SimpleNamespace(render=render)
    return original(self, naming, lambda: enumerate(request_factory()), *args, **kwargs)


@contextmanager
def _naming_input(index: int, queries: int | None, request: Any, remedy: str) -> Iterator[None]:
    """Names the input in a validation error. When an embedder scores, its `queries` come first."""
    try:
        yield
    except VLLMValidationError as error:
        if "data_2" in request:
            name = f"The pair of the query and document {index}"
        elif queries:
            name = f"Query {index}" if index < queries else f"Document {index - queries}"
        else:
            name = f"Input {index}"
        name += " (counting from 0)"
        if error.parameter != "input_tokens":
            error.args = (f"{name}: {error.args[0]}",)
            raise
        most = request["tok_params"].max_input_tokens
        raise VLLMValidationError(
            f"{name} is too long: this model's maximum context length is {most} tokens. Shorten "
            f"it, or, to keep as much as fits, {remedy}.",
            parameter=error.parameter,
        ) from None
