"""A bar chart in SVG: each engine's rate on each piece of work."""

from collections.abc import Mapping
from html import escape

_COLOURS = "#1f6feb", "#8c959f", "#afb8c1"
_LEFT, _LONGEST, _BAR = 110, 430, 22


def chart(title: str, rates: Mapping[str, Mapping[str, float]]) -> str:
    shapes, y = [f'<text x="12" y="24" font-weight="bold">{escape(title)}</text>'], 36
    for work, engines in rates.items():
        shapes.append(f'<text x="12" y="{y + 18}">{escape(work)}</text>')
        y += 26
        for (engine, rate), colour in zip(engines.items(), _COLOURS, strict=False):
            length = round(_LONGEST * rate / max(engines.values()))
            shapes += [
                f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(engine)}</text>',
                f'<rect x="{_LEFT}" y="{y}" width="{length}" height="{_BAR - 4}" fill="{colour}"/>',
                f'<text x="{_LEFT + length + 6}" y="{y + 14}">{rate:.0f}</text>',
            ]
            y += _BAR
    size = f'width="600" height="{y + 12}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 13px sans-serif">',
            f'<rect {size} fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
