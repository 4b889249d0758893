"""The one registry of monkey-patches. Each has a reason, must fit its target, and can be undone."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import delitem, setitem
from typing import Any, Literal, TypeVar

import wrapt

from vllm_backend_errors import RefusalError

F = TypeVar("F", bound=Callable[..., Any])

Method = Callable[..., Any]
Stage = Literal["process", "worker"]

DECLARED: list["PatchSet"] = []
_ABSENT = object()


class PatchError(RefusalError):
    pass


@dataclass(frozen=True)
class Patch:
    owner: Any
    """A module, class or table, by its dotted name, or an object."""
    attribute: str
    replacement: Any
    reason: str
    parameters: tuple[str, ...] | None = None
    """How the target's parameters must begin. By default, they must be the replacement's."""
    wraps: bool = False
    """Applies it once its module is imported, with the original in `replacement.__wrapped__`."""

    @property
    def target(self) -> str:
        owner = self.owner if isinstance(self.owner, str) else f"<{type(self.owner).__name__}>"
        return f"{owner}.{self.attribute}"


@dataclass
class PatchSet:
    """Patches that are declared together, as a module is imported, and applied later."""

    reason: str
    stage: Stage | None = "process"
    """Where it is applied: in every process of our platform, in workers, or (None) on demand."""
    patches: list[Patch] = field(default_factory=list)

    def __post_init__(self) -> None:
        DECLARED.append(self)

    def replaces(self, target: str) -> Callable[[F], F]:
        def declare(replacement: F) -> F:
            owner, _, attribute = target.rpartition(".")
            self.patches.append(Patch(owner, attribute, replacement, self.reason))
            return replacement

        return declare

    def wraps(self, target: str) -> Callable[[F], F]:
        """Declares a wrapper of `module.Class.method`, called as `wrapper(original, *args)`."""

        def declare(wrapper: F) -> F:
            def replacement(*args: Any, **kwargs: Any) -> Any:
                return wrapper(vars(replacement)["__wrapped__"], *args, **kwargs)

            _original, *taken = inspect.signature(wrapper).parameters.values()
            named = tuple(each.name for each in taken if each.kind == each.POSITIONAL_OR_KEYWORD)
            owner, _, name = target.rpartition(".")
            self.patches.append(Patch(owner, name, replacement, self.reason, named, wraps=True))
            return wrapper

        return declare

    def sets(self, table: str, key: str, value: Any) -> None:
        """Declares a patch that sets one entry of a dict."""
        self.patches.append(Patch(table, key, value, self.reason))

    def apply(self) -> None:
        for patch in self.patches:
            if patch.wraps:  # No process should import a part of vLLM only to patch it.
                module = patch.owner.rpartition(".")[0]
                hook = functools.partial(lambda waiting, _: apply(waiting), patch)
                wrapt.register_post_import_hook(hook, module)
            else:
                apply(patch)


# Each patch that is in place, and what it replaced, by its owner's id and its attribute.
_applied: dict[tuple[int, str], tuple[Patch, Any]] = {}


def apply(patch: Patch) -> None:
    """Checks the patch and puts it in place, unless it is there already."""
    owner = _resolve(patch)
    if earlier := _applied.get((id(owner), patch.attribute)):
        if earlier[0] == patch:
            return
        raise PatchError(f"{patch.target} is already patched, because: {earlier[0].reason}")

    check(patch)
    if patch.wraps:
        functools.update_wrapper(patch.replacement, getattr(owner, patch.attribute))
    original = (owner if isinstance(owner, dict) else vars(owner)).get(patch.attribute, _ABSENT)
    _applied[id(owner), patch.attribute] = patch, original
    (setitem if isinstance(owner, dict) else setattr)(owner, patch.attribute, patch.replacement)


def check(patch: Patch) -> None:
    """Raises if the target is missing, or has other parameters."""
    if isinstance(owner := _resolve(patch), dict):
        return
    actual = _parameters(getattr(owner, patch.attribute))
    whole = patch.parameters is None
    expected = _parameters(patch.replacement) if patch.parameters is None else patch.parameters
    if (actual if whole else actual[: len(expected)]) != expected:
        raise _patch_error(patch, f"it takes ({', '.join(actual)}), not ({', '.join(expected)})")


def undo(patch: Patch) -> None:
    """Restores what the patch replaced, if it is in place."""
    key = id(owner := _resolve(patch)), patch.attribute
    if key not in _applied or _applied[key][0] != patch:
        return
    _, original = _applied.pop(key)
    if original is _ABSENT:
        (delitem if isinstance(owner, dict) else delattr)(owner, patch.attribute)
    else:
        (setitem if isinstance(owner, dict) else setattr)(owner, patch.attribute, original)


def _resolve(patch: Patch) -> Any:
    try:
        owner = pkgutil.resolve_name(patch.owner) if isinstance(patch.owner, str) else patch.owner
        if not isinstance(owner, dict):
            getattr(owner, patch.attribute)
    except (ImportError, AttributeError) as error:
        raise _patch_error(patch, f"it does not exist ({error})") from error
    return owner


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _patch_error(patch: Patch, cause: str) -> PatchError:
    return PatchError(
        f"Cannot patch {patch.target}: {cause}. The patch is needed because: {patch.reason} "
        "Install a vLLM release that vllm-backend-plugin supports."
    )
