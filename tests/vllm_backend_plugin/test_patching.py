import textwrap

import pytest

from vllm_backend_plugin import patching
from vllm_backend_plugin.patching import Patch, PatchError


class Greeter:
    def greet(self, name, punctuation="!"):
        return f"hello {name}{punctuation}"


def test_a_patch_is_recorded_applied_once_and_undone():
    original = textwrap.dedent
    patch = Patch("textwrap", "dedent", lambda text: "patched", "A test.")
    patching.apply(patch)
    patching.apply(patch)
    assert textwrap.dedent(" x") == "patched"

    patching.undo(patch)
    patching.undo(patch)
    assert textwrap.dedent is original


def test_an_instance_is_patched_alone_and_only_once():
    greeter = Greeter()
    patch = Patch(greeter, "greet", str.upper, "The first reason.", parameters=("name",))
    patching.apply(patch)
    assert (greeter.greet("a"), Greeter().greet("a")) == ("A", "hello a!")
    with pytest.raises(PatchError, match=r"<Greeter>\.greet is already patched.*first reason"):
        patching.apply(Patch(greeter, "greet", str.lower, "Another.", parameters=("name",)))
    patching.undo(patch)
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
        patching.apply(patch)
    assert getattr(textwrap, attribute, None) is not patch.replacement


def test_an_entry_of_a_table_can_be_set_and_undone():
    table = {"old": 1}
    entries = [Patch(table, key, 2, "A reason.") for key in ("old", "new")]
    for entry in entries:
        patching.apply(entry)
    assert table == {"old": 2, "new": 2}
    for entry in entries:
        patching.undo(entry)
    assert table == {"old": 1}
