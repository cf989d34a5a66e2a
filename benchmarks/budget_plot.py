"""The plot of memory against latency, as SVG."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 540, 20, 300
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


class Point(NamedTuple):
    arena_mib: float
    latency: float
    """Relative to the untiled model's."""


def draw(curves: Mapping[str, Sequence[Point]]) -> str:
    """Memory is on a logarithmic axis."""
    points = [point for curve in curves.values() for point in curve]
    powers = [math.log2(point.arena_mib) for point in points]
    tenths = [point.latency * 10 for point in points]
    columns = range(math.floor(min(powers)), math.floor(max(powers)) + 2)
    rows = range(math.floor(min(tenths)), math.floor(max(tenths)) + 2)

    def x(power: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (power - columns[0]) / (len(columns) - 1), 1)

    def y(tenth: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (tenth - rows[0]) / (len(rows) - 1), 1)

    parts = ['<rect width="700" height="350" fill="white"/>']
    for power in columns:
        parts.append(f'<path d="M{x(power)} {_TOP}V{_BOTTOM}" stroke="#ddd"/>')
        parts.append(_text(x(power), _BOTTOM + 16, f"{2**power:g}", "middle"))
    for tenth in rows[:: len(rows) // 12 + 1]:
        parts.append(f'<path d="M{_LEFT} {y(tenth)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 6, y(tenth) + 4, f"{tenth / 10:.1f}", "end"))
    parts.append(_text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, "Planned arena, MiB", "middle"))
    label = _text(-(_TOP + _BOTTOM) / 2, 18, "Latency relative to the untiled model", "middle")
    parts.append(f'<g transform="rotate(-90)">{label}</g>')
    for index, ((name, curve), colour) in enumerate(zip(curves.items(), cycle(_COLOURS))):
        corners = [(x(math.log2(point.arena_mib)), y(point.latency * 10)) for point in curve]
        line = " ".join(f"{across},{down}" for across, down in corners)
        dots = "".join(f'<circle cx="{across}" cy="{down}" r="3.5"/>' for across, down in corners)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<g fill="{colour}">{dots}{_text(_RIGHT + 16, _TOP + 12 + 20 * index, name, "start")}</g>')
    header = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 350" font-family="sans-serif" font-size="13">'
    return "\n".join([header, *parts, "</svg>\n"])


def _text(across: float, down: float, content: str, anchor: str) -> str:
    return f'<text x="{across}" y="{down}" text-anchor="{anchor}">{content}</text>'
