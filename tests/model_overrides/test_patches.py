import textwrap

import pytest

from vllm_backend_models import patches
from vllm_backend_models.patches import Patch, PatchError


class Greeter:
    def greet(self, name, punctuation="!"):
        return f"hello {name}{punctuation}"


def test_a_patch_is_recorded_applied_once_and_undone():
    original = textwrap.dedent
    patch = Patch("textwrap", "dedent", lambda text: "patched", "A test.")
    patches.apply(patch)
    patches.apply(patch)
    assert textwrap.dedent(" x") == "patched"
    assert patches.applied().count(patch) == 1

    patches.undo(patch)
    patches.undo(patch)
    assert textwrap.dedent is original
    assert patch not in patches.applied()


def test_an_instance_is_patched_alone_and_only_once():
    greeter = Greeter()
    patch = Patch(greeter, "greet", str.upper, "The first reason.", parameters=("name",))
    patches.apply(patch)
    assert (greeter.greet("a"), Greeter().greet("a")) == ("A", "hello a!")
    with pytest.raises(PatchError, match=r"<Greeter>\.greet is already patched.*first reason"):
        patches.apply(Patch(greeter, "greet", str.lower, "Another.", parameters=("name",)))
    patches.undo(patch)
    assert vars(greeter) == {}


@pytest.mark.parametrize(
    ("owner", "attribute", "message"),
    [
        ("textwrap", "undent", r"textwrap\.undent: it does not exist"),
        ("textwrap.gone", "dedent", r"textwrap\.gone\.dedent: it does not exist"),
        ("textwrap", "indent", r"it takes \(text, prefix, predicate\), not \(text\)"),
    ],
)
def test_a_patch_that_does_not_fit_is_an_error(owner, attribute, message):
    patch = Patch(owner, attribute, lambda text: text, "Its reason.")
    with pytest.raises(PatchError, match=f"{message}.*Its reason"):
        patches.apply(patch)
    assert patch not in patches.applied()
