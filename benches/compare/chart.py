"""The chart in docs/performance.svg."""

import math
from collections.abc import Iterable
from statistics import median

from .comparisons import Comparison
from .report import ratio

WIDTH, ROW_HEIGHT = 1000, 24
# A ratio of 1 is drawn at this distance from the left edge.
LEVEL = 860
PIXELS_PER_DOUBLING = 44
# The bars stop at these ratios, so that they stay clear of the titles and of the edge.
SHORTEST, LONGEST = 1 / 90, 4


def draw(comparisons: Iterable[Comparison]) -> str:
    """Returns an SVG of meshpact's ratios to the best peers, on a logarithmic scale."""
    rows = [it for it in comparisons if it.ratios]
    height = ROW_HEIGHT * len(rows) + 64
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"',
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        '<text x="16" y="26" font-weight="bold">'
        "meshpact's cost divided by the best peer's (log scale, lower is better)</text>",
    ]
    for at, it in enumerate(rows):
        cost, y = median(it.ratios), 48 + at * ROW_HEIGHT
        end = LEVEL + PIXELS_PER_DOUBLING * math.log2(min(max(cost, SHORTEST), LONGEST))
        colour, anchor, gap = ("#1b8a6b", "end", -6) if cost <= 1 else ("#c2570c", "start", 6)
        parts += [
            f'<text x="16" y="{y + 13}">{it.row.title} <tspan fill="#667">vs {it.best_peer}</tspan></text>',
            f'<path d="M{LEVEL} {y + 8}H{end:.0f}" stroke="{colour}" stroke-width="16"/>',
            f'<text x="{end + gap:.0f}" y="{y + 13}" text-anchor="{anchor}">{ratio(cost)}</text>',
        ]
    parts += [
        f'<path d="M{LEVEL} 40V{height - 12}" stroke="#334"/>',
        f'<text x="{LEVEL}" y="32" text-anchor="middle" fill="#667">the same</text></svg>\n',
    ]
    return "\n".join(parts)
