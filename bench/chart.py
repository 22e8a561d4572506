"""The speed-ups as an SVG bar chart."""

from __future__ import annotations

import math


def speed_chart(bars: list[tuple[str, float, str]], title: str) -> str:
    """Each bar is a row's name, how many times faster Mantissa is, and the peer."""
    low = min([0.7, *(0.9 * ratio for _, ratio, _ in bars)])
    high = max([2.0, *(ratio for _, ratio, _ in bars)])

    def x(ratio: float) -> float:
        return round(150 + 380 * math.log(ratio / low) / math.log(high / low), 1)

    bottom = 40 + 22 * len(bars)
    parts = [
        f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 720 {bottom + 28}' font-family='sans-serif'",
        f"font-size='12'><rect width='720' height='{bottom + 28}' fill='white'/>",
        f"<text x='360' y='20' text-anchor='middle'>{title}</text>",
    ]
    for tick in (tick for tick in (1, 2, 5, 10, 20, 50, 100, 200, 500) if tick <= high):
        parts.append(f"<path d='M{x(tick)} 34V{bottom}' stroke='{'#1d2330' if tick == 1 else '#e4e5e1'}'/>")
        parts.append(f"<text x='{x(tick)}' y='{bottom + 16}' text-anchor='middle' fill='#667085'>{tick} x</text>")
    for i, (name, ratio, peer) in enumerate(bars):
        y, colour = 40 + 22 * i, "#2f6fde" if ratio >= 1 else "#d6402f"
        parts.append(f"<text x='140' y='{y + 12}' text-anchor='end'>{name}</text>")
        parts.append(f"<path d='M{x(1)} {y + 8}H{x(ratio)}' stroke='{colour}' stroke-width='15'/>")
        parts.append(f"<text x='{x(max(ratio, 1)) + 6}' y='{y + 12}' fill='#667085'>{ratio:.2f} x {peer}</text>")
    return "\n".join([*parts, "</svg>\n"])
