"""Bounds the time and memory of every chat template that transformers or vLLM renders."""

from typing import Any

from vllm_backend_plugin.patches.upstream_fixes import template_bounds
from vllm_backend_plugin.patching import Method, PatchSet

TEMPLATE_PATCHES = PatchSet(
    "A model's chat template can take all the memory or never end. Neither transformers nor vLLM "
    "bounds it, or lets us choose the environment that renders it."
)
_SANDBOX = "jinja2.sandbox.ImmutableSandboxedEnvironment"


@TEMPLATE_PATCHES.wraps(f"{_SANDBOX}.parse")
def _guard_operations(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Guards the environment at parsing, since even listing variables evaluates constants."""
    template_bounds.guard_operations(self)
    return original(self, *args, **kwargs)


@TEMPLATE_PATCHES.wraps(f"{_SANDBOX}.from_string")
def _add_budget_checks(original: Method, self: Any, source: str, globals: Any = None) -> Any:
    metered = template_bounds.metered(self, source)
    return original(self, metered, globals, template_bounds.BoundedTemplate)


@TEMPLATE_PATCHES.wraps(f"{_SANDBOX}.call")
def _guard_methods(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    _self, _context, method, *arguments = args
    template_bounds.guard_method(method, (*arguments, *kwargs.values()))
    return original(*args, **kwargs)


@TEMPLATE_PATCHES.wraps("vllm.renderers.base.BaseRenderer.warmup")
def _refuse_costly_template(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    """Refuses at start-up a template that overruns its budget on vLLM's short warm-up chat."""
    with template_bounds.refusing_overruns():
        original(self, *args, **kwargs)
