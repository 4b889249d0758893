"""Writes the support table from the results of the tests that are marked `shows`."""

import re
from collections import defaultdict

import pytest

from support.families import FAMILIES

COLUMNS = "Float", "Int8", "TP", "PP"
ORACLES = {"transformers": "transformers", "plain": "A plain one in the tests"}


class SupportTable:
    def __init__(self, page):
        self.page, self.results = page, defaultdict(set)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        for marker in item.iter_markers("shows"):
            family = marker.kwargs.get("family") or item.callspec.params["family"]
            if report.failed:
                self.results[family, *marker.args].add("**Fails**")
            elif report.passed and report.when == "call":
                self.results[family, *marker.args].add(
                    "Real" if marker.kwargs.get("real") else "Random"
                )
        return report

    def cell(self, family, column):
        results = self.results[family, column]
        return next(
            (each for each in ("**Fails**", "Real", "Random") if each in results), "Untested"
        )

    def pytest_sessionfinish(self):
        from vllm_backend_models.families import FAMILIES as DESCRIBED

        rows = [["Family", "Architectures", *COLUMNS, "Oracle"], ["---"] * (len(COLUMNS) + 3)]
        for family in DESCRIBED:
            oracle = FAMILIES[family.name].oracle if family.name in FAMILIES else "transformers"
            architectures = ", ".join(f"`{each}`" for each in family.architectures)
            cells = [self.cell(family.name, column) for column in COLUMNS]
            rows.append([family.name, architectures, *cells, ORACLES[oracle]])
        table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        self.page.write_text(re.sub(r"(?m)(^\|.*\n)+", table, self.page.read_text(), count=1))
