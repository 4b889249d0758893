"""Draws the charts of the manual."""

from collections.abc import Mapping
from itertools import cycle
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "the same file each time"})


def draw(
    file: Path, title: str, rates: Mapping[str, Mapping[str, float]], kl: Mapping[str, float]
) -> None:
    """Speed against distance from float32, with a panel for each piece of work.

    A name's first word is its engine, which sets the colour, and the rest sets the marker.
    """
    figure, panels = plt.subplots(
        ncols=len(rates), figsize=(2 + 3 * len(rates), 3.6), squeeze=False, layout="constrained"
    )
    parts = {name: name.partition(" ")[::2] for name in kl}
    engines, files = (dict.fromkeys(each) for each in zip(*parts.values(), strict=True))
    colours = {engine: f"C{index}" for index, engine in enumerate(engines)}
    markers = dict(zip(files, cycle("osD^vP*X")))
    for panel, (work, of_engines) in zip(panels[0], rates.items(), strict=True):
        for name, (engine, own) in parts.items():
            panel.plot(kl[name], of_engines[name], markers[own], color=colours[engine], label=name)
        panel.set(title=work, xscale="log", xlabel="Mean KL from float32")
        panel.set_ylim(0, 1.1 * max(of_engines[name] for name in kl))
    panels[0, 0].set_ylabel("Tokens a second")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(title)
    figure.savefig(file, metadata={"Date": None})


def draw_ratios(file: Path, title: str, ratios: Mapping[str, list[float]]) -> None:
    """A bar for each median, in red if it is a loss, with a line over its range."""
    figure, panel = plt.subplots(figsize=(8, 1.2 + 0.3 * len(ratios)), layout="constrained")
    for name, rounds in ratios.items():
        panel.barh(name, middle := median(rounds), color="C0" if middle >= 1 else "C3")
        panel.hlines(name, min(rounds), max(rounds), color="black")
        panel.annotate(f" {middle:.2f}", (max(rounds), name), va="center")
    panel.axvline(1, color="grey", linestyle="--")
    panel.set(xlabel="Our rate over the fastest peer's", xmargin=0.1)
    panel.invert_yaxis()
    figure.suptitle(title, fontsize="medium")
    figure.savefig(file, metadata={"Date": None})
