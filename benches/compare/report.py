"""Tables in Markdown."""

import textwrap
from collections.abc import Collection, Iterable, Sequence
from statistics import median

from .comparisons import PEERS, Comparison
from .rounds import Samples


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def ratio(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def spread(values: Collection[float], unit: str = "") -> str:
    """The median, and half the range. A median of zero is followed by any higher value that it hides."""
    middle = median(values)
    text = f"{number(middle)} {unit}".strip()
    if not middle and max(values):
        return f"{text} (up to {number(max(values))})"
    return (
        f"{text} ±{(max(values) - min(values)) / 2 / abs(middle):.0%}" if middle and len(values) > 1 else text
    )


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 110)


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def all_figures(samples: Samples, contenders: Sequence[str]) -> str:
    names = [it for it in contenders if any(it in measured for measured in samples.values())]
    rows = (
        [figure, *(spread(measured[it].values()) if it in measured else "" for it in names)]
        for figure, measured in samples.items()
    )
    return table(["Figure", *names], rows)


def side_by_side(comparisons: Sequence[Comparison]) -> str:
    """The last column holds the median of the per-round ratios, and in brackets their range."""
    peers = [peer for peer in PEERS if any(peer in it.theirs for it in comparisons)]

    def row(it: Comparison) -> list[str]:
        columns = [it.ours, *(it.theirs.get(peer) for peer in peers)]
        figures = [spread(series.values(), it.row.unit) if series else "" for series in columns]
        summary = ratio(median(it.ratios)) if it.ratios else ""
        if len(it.ratios) > 1:
            summary += f" ({ratio(min(it.ratios))}–{ratio(max(it.ratios))})"
        return [it.row.title, *figures, it.best_peer, summary]

    return table(["Benchmark", "meshpact", *peers, "Best peer", "meshpact ÷ best"], map(row, comparisons))
