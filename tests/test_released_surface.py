"""What a program may rely on in any release, it may rely on today."""

import re
from pathlib import Path

import pytest

from support.surface import choice_is_free, facts, parameter_facts

RELEASES = sorted((Path(__file__).parent / "fixtures/surface").glob("*.txt"))

REMOVED_OPS = "experts", "int8_experts"


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return facts(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_every_released_fact_still_holds(release, today):
    released = release.read_text().splitlines()
    assert len(released) > 200
    removed = re.compile(rf"(::|ops\.)({'|'.join(REMOVED_OPS)})\b")
    kept = [fact for fact in released if not removed.search(fact)]
    assert [fact for fact in kept if fact not in today and not choice_is_free(fact)] == []


@pytest.mark.parametrize("name", REMOVED_OPS)
def test_what_is_removed_has_its_upgrade_step(name):
    assert f"`{name}`" in (Path(__file__).parents[1] / "CHANGELOG.md").read_text()


@pytest.mark.parametrize(
    ("later", "fits"),
    [
        (lambda a, b=1, c=2, *, d=3: None, True),
        (lambda a, b=2: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
        (lambda z, b=1: None, False),
    ],
)
def test_only_an_optional_parameter_at_the_end_is_no_break(later, fits):
    released = set(parameter_facts("f", lambda a, b=1: None))
    assert (released <= set(parameter_facts("f", later))) == fits
