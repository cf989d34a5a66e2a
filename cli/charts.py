"""The geometry of the HTML report's two plots of memory. The template draws it."""

import zlib
from typing import Any, NamedTuple

WIDTH, HEIGHT = 860, 220
_MOST_BUFFERS = 4000
"""Beyond this, the smallest are less than a pixel and only make the file large."""


class Curve(NamedTuple):
    outline: str
    peak: dict[str, Any]
    peak_x: float
    top: int


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    hue: int
    buffer: dict[str, Any]


class RegionMap(NamedTuple):
    region: str
    top: int
    boxes: list[Box]
    left_out: int


def live_memory(timeline: dict[str, Any]) -> Curve | None:
    """Live bytes over the schedule. Where steps outnumber pixels, each column shows its highest."""
    steps = timeline["steps"]
    live = [step["live_bytes"] for step in steps]
    if not any(live):
        return None
    top, columns = max(live), min(len(live), WIDTH)
    outline = [f"M0 {HEIGHT}"]
    for column in range(columns):
        highest = max(live[column * len(live) // columns : (column + 1) * len(live) // columns])
        outline.append(f"V{HEIGHT * (1 - highest / top):.1f}H{WIDTH * (column + 1) / columns:.1f}")
    at = live.index(top)
    return Curve("".join(outline) + f"V{HEIGHT}Z", steps[at], round(WIDTH * (at + 0.5) / len(live), 1), top)


def region_maps(timeline: dict[str, Any]) -> list[RegionMap]:
    """The buffers of each region of intermediates, by address and time."""
    regions: dict[str, list[dict[str, Any]]] = {}
    for buffer in timeline["buffers"]:
        if buffer["size"] and buffer["region"] not in ("input", "output"):
            regions.setdefault(buffer["region"], []).append(buffer)
    return [_region_map(region, buffers, len(timeline["steps"])) for region, buffers in regions.items()]


def _region_map(region: str, buffers: list[dict[str, Any]], steps: int) -> RegionMap:
    top = max(buffer["offset"] + buffer["size"] for buffer in buffers)
    largest = sorted(buffers, key=lambda each: -each["size"] * (each["last"] - each["first"] + 1))[:_MOST_BUFFERS]
    boxes = [
        Box(
            round(WIDTH * buffer["first"] / steps, 2),
            round(HEIGHT * (1 - (buffer["offset"] + buffer["size"]) / top), 2),
            round(WIDTH * (buffer["last"] - buffer["first"] + 1) / steps, 2),
            round(HEIGHT * buffer["size"] / top, 2),
            zlib.crc32(buffer["name"].encode(errors="replace")) % 360,
            buffer,
        )
        for buffer in largest
    ]
    return RegionMap(region, top, boxes, len(buffers) - len(boxes))
