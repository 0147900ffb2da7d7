"""Tables in Markdown, and a chart in SVG."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from statistics import median

from .goals import Standing
from .rounds import Samples


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: Sequence[float], unit: str = "") -> str:
    """The median, and half the range. A median of zero is followed by any higher value that it hides."""
    middle = median(values)
    text = f"{number(middle)} {unit}".strip().replace(" /", "/")
    if not middle and max(values):
        return f"{text} (up to {number(max(values))})"
    return (
        f"{text} ±{(max(values) - min(values)) / 2 / abs(middle):.0%}" if middle and len(values) > 1 else text
    )


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 110)


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def all_figures(samples: Samples, names: Sequence[str]) -> str:
    rows = ([figure, *(spread(by[it]) if it in by else "" for it in names)] for figure, by in samples.items())
    return table(["Figure", *names], rows)


def goals(standings: Iterable[Standing]) -> str:
    def row(it: Standing) -> list[str]:
        unit, sign = it.goal.unit, "≥" if it.is_rate else "≤"
        theirs, ratio = (f"{it.rival} {spread(it.theirs, unit)}", f"{it.value:.2f}") if it.rival else ("", "")
        bound = f"{sign} {it.goal.bound:g}" + ("" if it.rival else f" {unit}")
        return [it.goal.title, spread(it.ours, unit), theirs, ratio, bound, "yes" if it.is_met else "**no**"]

    return table(["Benchmark", "meshpact", "Against", "Ratio", "Goal", "Met"], map(row, standings))


def chart(standings: Iterable[Standing]) -> str:
    """meshpact's cost as a share of its rival's, on a logarithmic scale."""
    rows, level, per_doubling, row_height = [it for it in standings if it.rival], 690, 48, 24
    height = row_height * len(rows) + 64
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 {height}"',
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="860" height="{height}" fill="white"/>',
        '<text x="16" y="26" font-weight="bold">Cost of meshpact over the other (log scale)</text>',
    ]
    for at, it in enumerate(rows):
        cost, y = max(1 / it.value if it.is_rate else it.value, 0.001), 48 + at * row_height
        end = level + per_doubling * min(max(math.log2(cost), -6.5), 2.5)
        colour, anchor, gap = ("#1b8a6b", "end", -6) if cost <= 1 else ("#c2570c", "start", 6)
        parts += [
            f'<text x="16" y="{y + 13}">{it.goal.title} <tspan fill="#667">vs {it.rival}</tspan></text>',
            f'<path d="M{level} {y + 8}H{end:.0f}" stroke="{colour}" stroke-width="16"/>',
            f'<text x="{end + gap:.0f}" y="{y + 13}" text-anchor="{anchor}">{cost:.2f}</text>',
        ]
    parts += [
        f'<path d="M{level} 40V{height - 12}" stroke="#334"/>',
        f'<text x="{level}" y="32" text-anchor="middle" fill="#667">the same</text></svg>\n',
    ]
    return "\n".join(parts)
