"""Writes the support table from the results of the tests that are marked `shows`."""

import re
from collections import defaultdict

from support.families import FAMILIES

COLUMNS = "Float", "Int8", "TP", "PP"
ORACLES = {"transformers": "transformers", "plain": "Plain"}
OTHER_ORACLES = {"ChatGLM-6B": "plain"}


class SupportTable:
    def __init__(self, page):
        self.page, self.results = page, defaultdict(set)

    def pytest_itemcollected(self, item):
        for marker in item.iter_markers("shows"):
            family = marker.kwargs.get("family") or item.callspec.params["family"]
            result = marker.kwargs.get("result", "Real" if marker.kwargs.get("real") else "Random")
            item.user_properties.append(("shows", [family, *marker.args, result]))

    def pytest_runtest_logreport(self, report):
        for _, (family, column, result) in report.user_properties:
            if report.failed or (report.passed and report.when == "call"):
                self.results[family, column].add("**Fails**" if report.failed else result)

    def cell(self, family, column):
        results = self.results[family, column]
        return next(
            (each for each in ("**Fails**", "Real", "Random", "Refused") if each in results),
            "Untested",
        )

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workerinput"):  # one of xdist's, which sees only its share
            return
        from vllm_backend_models.families import FAMILIES as DESCRIBED

        # A run of some families' tests leaves the other rows as they are.
        lines = re.findall(r"(?m)^\| (.*) \|$", self.page.read_text())
        earlier = {row[0]: row for row in (line.split(" | ") for line in reversed(lines))}
        tested = {family for family, _ in self.results}
        rows = [["Family", "Architectures", *COLUMNS, "Oracle"], ["---"] * (len(COLUMNS) + 3)]
        for family in DESCRIBED:
            other = OTHER_ORACLES.get(family.name, "transformers")
            oracle = FAMILIES[family.name].oracle if family.name in FAMILIES else other
            architectures = ", ".join(f"`{each}`" for each in family.architectures)
            cells = [self.cell(family.name, column) for column in COLUMNS]
            own = [family.name, architectures, *cells, ORACLES[oracle]]
            rows.append(own if family.name in tested else earlier.get(family.name, own))
        table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        self.page.write_text(re.sub(r"(?m)(^\|.*\n)+", table, self.page.read_text(), count=1))
