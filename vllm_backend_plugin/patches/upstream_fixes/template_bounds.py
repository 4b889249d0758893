"""Bounds the time and the memory that rendering a chat template takes.

A template is a program that comes with the model. Jinja's sandbox limits what it can reach, but not
what it can spend. So each rendering gets a budget in step with its input, which is checked at every
turn of a loop and for every value that is made.
"""

import functools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import GeneratorType
from typing import Any

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from vllm_backend_errors import RefusalError

_SECONDS, _SECONDS_PER_ITEM = 5.0, 0.002
_CHARACTERS, _CHARACTERS_PER_CHARACTER = 1 << 25, 64
_USUAL_CHARACTERS, _USUAL_PER_CHARACTER = 1 << 18, 4
_MOST_BITS = 1 << 14

_CHECK, _KEEP = "_check", "_keep"
# One call of these filters and methods can make a value far larger than its arguments.
_WIDENING = {
    *("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "wordwrap", "tojson"),
    *("batch", "slice", "join", "replace", "format", "format_map", "to_bytes"),
}
_WIDTH = re.compile(r"[%:][-+ #<>^=.]*(\d{1,20})")


class _Budget:
    def __init__(self, variables: Any) -> None:
        sizes = list(map(_size, _walk(variables)))
        self._room = _CHARACTERS + _CHARACTERS_PER_CHARACTER * sum(sizes)
        self._usual = _USUAL_CHARACTERS + _USUAL_PER_CHARACTER * sum(sizes)
        seconds = _SECONDS + _SECONDS_PER_ITEM * len(sizes)
        self._deadline = time.monotonic() + seconds
        self._cpu_deadline = time.thread_time() + seconds
        self.overrun: str | None = None

    def require(self, size: int) -> None:
        if size > self._room:
            self.stop("memory")
        if size > self._usual:  # No prompt needs such a value, and many might be held at once.
            self._room -= size
        # The first clock is the quicker to read, and the second is fair on a busy machine.
        if time.monotonic() > self._deadline and time.thread_time() > self._cpu_deadline:
            self.stop("time")

    def keep(self, value: Any) -> None:
        """Charges a value and its contents to the budget. A list held twice counts twice."""
        for part in _walk(value):
            self.require(size := _size(part))
            self._room -= size

    def stop(self, resource: str) -> None:
        self.overrun = (
            f"The chat template takes more {resource} than any prompt needs, and was stopped. "
            "Serve the model with another one in --chat-template."
        )
        raise TemplateError(self.overrun)


# Where it is unset, Jinja is folding constants, and leaves alone any expression that raises.
_budget: ContextVar[_Budget] = ContextVar("budget")


@contextmanager
def refusing_overruns() -> Iterator[None]:
    """Refuses a template that was stopped inside, even if its error was caught there."""
    before = _budget.get(None)
    yield
    if (latest := _budget.get(None)) and latest is not before and latest.overrun:
        raise RefusalError(latest.overrun)


class BoundedTemplate(Template):
    def new_context(self, vars: Any = None, *args: Any, **kwargs: Any) -> Context:
        _budget.set(_Budget(vars))  # Each way of rendering begins here.
        return super().new_context(vars, *args, **kwargs)


def guard_operations(environment: SandboxedEnvironment) -> None:
    """Has each operation that can make a huge value check the budget beforehand."""
    if _CHECK in environment.filters:
        return
    environment.intercepted_binops = frozenset(["+", "*", "**", "%"])
    for operator in environment.intercepted_binops:
        environment.binop_table[operator] = _guarded(operator, environment.binop_table[operator])
    for name in _WIDENING & environment.filters.keys():
        environment.filters[name] = _guarded(name, environment.filters[name])
    environment.filters |= {_CHECK: _check, _KEEP: _keep}
    environment.globals.pop("lipsum", None)


def guard_method(method: Any, arguments: tuple[Any, ...]) -> None:
    """Checks the budget before a method call that can make a huge value, such as `text.replace`."""
    if (name := getattr(method, "__name__", None)) in _WIDENING:
        owner = getattr(getattr(method, "__wrapped__", method), "__self__", None)
        _require_room(name, (owner, *arguments))


def metered(environment: SandboxedEnvironment, source: str) -> nodes.Template:
    """Parses a template, and adds the checks to it."""
    return _Meter().visit(environment.parse(source)).set_environment(environment)


class _Meter(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.For():
                node.test = node.test and _wrap_in_filter(_CHECK, node.test)
                turn = _wrap_in_filter(_CHECK, nodes.Const(None, lineno=node.lineno))
                node.body.insert(0, nodes.ExprStmt(turn, lineno=node.lineno))
            case nodes.Output():
                node.nodes = [_wrap_in_filter(_KEEP, each) for each in node.nodes]
            case nodes.CallBlock(call=nodes.Filter(node=nodes.Call() as call)):
                node.call = call  # Jinja needs it bare.
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") if node.find(nodes.Name):
                return _wrap_in_filter(_KEEP, node)
            case nodes.Concat():
                node.nodes = [_wrap_in_filter(_CHECK, each) for each in node.nodes]
                return _wrap_in_filter(_CHECK, node)
            case nodes.Call() | nodes.Filter():
                return _wrap_in_filter(_CHECK, node)
        return node


def _wrap_in_filter(name: str, node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


@pass_context  # This keeps Jinja from folding it into a constant.
def _check(_: Context, value: Any) -> Any:
    _budget.get().require(_size(value))
    return value


@pass_context
def _keep(_: Context, value: Any) -> Any:
    _budget.get().keep(value)
    return value


def _guarded(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
    own = int(hasattr(operation, "jinja_pass_arg"))  # Jinja gives such a filter its context first.

    @functools.wraps(operation)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        # A lazy sequence has no length to check.
        args = tuple(list(each) if isinstance(each, GeneratorType) else each for each in args)
        _require_room(name, (*args[own:], *kwargs.values()))
        return operation(*args, **kwargs)

    return guarded


def _require_room(name: str, operands: tuple[Any, ...]) -> None:
    """Estimates the size of what an operation would make, and checks that against the budget."""
    budget, sizes = _budget.get(), list(map(_size, operands))
    numbers = [abs(each) for each in operands if isinstance(each, int)]
    match name, operands:
        case "*" | "**", (int(left), int(right)):
            bits = left.bit_length()
            if (bits + right.bit_length() if name == "*" else bits * right) > _MOST_BITS:
                budget.stop("time")
        case "+", (list() | tuple(), list() | tuple()):
            budget.keep(min(operands, key=len))
        case "+", _:
            budget.require(sum(sizes))
        case "*", _:
            budget.require(sum(map(_size, _walk(operands))) * max(numbers, default=0))
        case "replace", (str(text), str(old), str(new), *_):
            budget.require(text.count(old) * len(new))
        case "%" | "format" | "format_map", (str(text), *given):
            fields, widths = text.count("%") + text.count("{"), map(int, _WIDTH.findall(text))
            budget.require(sum(widths) + fields * max(map(_size, _walk(given))))
        case _ if name in _WIDENING:
            *_, second, first = sorted([1, 1, *numbers, *sizes])
            budget.require(first * second)


def _size(value: Any) -> int:
    return len(value) if isinstance(value, str | bytes | list | tuple | dict | range) else 0


def _walk(value: Any) -> Iterator[Any]:
    """Yields a value and all that it holds."""
    waiting = [value]
    while waiting:
        yield (value := waiting.pop())
        if isinstance(value, dict | list | tuple):
            waiting.extend(value.values() if isinstance(value, dict) else value)
