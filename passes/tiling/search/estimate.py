"""Memory and time of a tiled section, from one step in the middle of the stream.

Every figure is linear in the pitch, so the work here does not depend on the sizes of the tensors.
"""

import math
from collections.abc import Collection
from fractions import Fraction
from functools import cached_property
from itertools import accumulate

from optimizer.graph import Node, Value
from optimizer.graph.operands import fixed_shape

from ..sections.section import Section
from ..sections.steps import frontiers
from ..sections.timeline import is_outermost, works_in_place

# Time is counted in multiply-accumulates. These are rough figures for onnxruntime on a desktop CPU.
NODE_TIME = 300_000
SHUFFLE_TIME_PER_BYTE = 8
"""Splitting and joining rows, and the changes of layout that this forces around a convolution."""
TRAFFIC_TIME_PER_BYTE = 2

_FINEST_DIVISION = 8
_COMPUTE, _DIVIDE, _PHASES = 1, 2, 3
"""A node first assembles its inputs, then computes, then divides its results."""


class Estimate:
    def __init__(self, section: Section, recomputed: frozenset[Node] = frozenset()) -> None:
        self.section = section
        self.recomputed = recomputed
        self.kept_rows: dict[Value, int] = {}
        """The rows of a value that are left over for later steps."""
        self.repeated_rows: dict[Node, int] = {}
        """The rows that a node computes in two successive steps."""
        self._extra_rows: dict[tuple[Node, int], int] = {}
        self._trace_overlaps()

    def _trace_overlaps(self) -> None:
        section = self.section
        front = frontiers(section, Fraction(1))
        needed_from: dict[Value, int] = {}
        for node, cut in reversed(section.cuts.items()):
            starts = {value: needed_from[value] for value in node.outputs if value in needed_from}
            resumes_at = min(starts.values()) if node in self.recomputed else front[node]
            if node in self.recomputed:
                self.repeated_rows[node] = max(front[node] - resumes_at, 0)
            else:
                self.kept_rows.update((value, front[node] - row) for value, row in starts.items() if row < front[node])
            for position, reach in cut.inputs.items():
                value, start = node.input(position), reach.start(resumes_at)
                needed_from[value] = min(start, needed_from.get(value, start))
                self._extra_rows[node, position] = max(reach.stop(front[node]) - start, 0)
        self.lead = min(max(front[node] / cut.size for node, cut in section.cuts.items()) - 1, 4)
        """The share of its rows by which the foremost node runs ahead."""

    def steps(self, pitch: Fraction) -> int:
        return math.ceil((1 + self.lead) / pitch - 1e-9)

    def round_pitch(self, limit: Fraction) -> Fraction | None:
        """A pitch up to `limit` that gives a node's tiles one height, so that a runtime can reuse their buffers."""
        cuts = self.section.cuts.values()
        rows = self.section.coarsest_rows
        if limit * rows < 1:
            division = 1 << (math.ceil(1 / (limit * rows)) - 1).bit_length()
            divisible = division <= _FINEST_DIVISION and not self.section.grids
            return Fraction(1, rows * division) if divisible and rows * division <= max(c.size for c in cuts) else None
        steps = self.steps(Fraction(int(limit * rows), rows))
        return Fraction(min(math.ceil((1 + self.lead) * rows / steps - 1e-9), int(limit * rows)), rows)

    def loads(self, in_pieces: Collection[Value]) -> list[tuple[float, int]]:
        """For each moment of a step, its bytes as `fixed + pitch * scaled`, without sources and finished rows."""
        section, timeline = self.section, self.section.timeline
        moments = {node: index * _PHASES for index, node in enumerate(section.cuts)}
        fixed, scaled = [0.0] * (len(moments) * _PHASES + 1), [0] * (len(moments) * _PHASES + 1)

        def hold(value: Value, axis: int, extra_rows: int, first: int, last: int) -> None:
            size = timeline.size(value)
            extra = size * extra_rows / fixed_shape(value)[axis]
            fixed[first] += extra
            fixed[last + 1] -= extra
            scaled[first] += size
            scaled[last + 1] -= size

        def is_copied(value: Value, axis: int) -> bool:
            if section.makes(value):
                return value in self.kept_rows
            return value.const is None and (value in in_pieces or not is_outermost(value, axis))

        for node, cut in section.cuts.items():
            now = moments[node]
            for position, reach in cut.inputs.items():
                value, extra = node.input(position), self._extra_rows[node, position]
                if is_copied(value, reach.axis):
                    hold(value, reach.axis, extra, now, now + (not self._is_overwritten(value, node)))
            for value in node.outputs:
                if cut.axis is None:
                    fixed[now + _COMPUTE] += timeline.size(value)
                    fixed[now + _PHASES] -= timeline.size(value)
                elif value in section.reads:
                    reader, _ = section.reads[value][-1]
                    is_read_directly = value not in self.kept_rows and not self._is_overwritten(value, reader)
                    extra = self.repeated_rows.get(node, 0)
                    hold(value, cut.axis, extra, now + _COMPUTE, moments[reader] + is_read_directly)
                    if value in self.kept_rows:
                        hold(value, cut.axis, 0, now + _DIVIDE, now + _DIVIDE)
                        share = self.kept_rows[value] / cut.size
                        fixed[0] += timeline.size(value) * min(share, 1) * (value not in section.exits)
        return _upper_envelope(list(zip(accumulate(fixed[:-1]), accumulate(scaled), strict=False)))

    def _is_overwritten(self, value: Value, reader: Node) -> bool:
        size = self.section.timeline.size
        return works_in_place(reader) and size(value) == size(reader.output)

    def extra_macs(self, pitch: Fraction) -> float:
        return self._macs_per_step * (self.steps(pitch) - 1)

    @cached_property
    def _macs_per_step(self) -> float:
        """The multiply-accumulates that each further step repeats."""
        timeline, total = self.section.timeline, 0.0
        for node, cut in self.section.cuts.items():
            if node.op == "ConvTranspose" and 0 in cut.inputs:
                total += timeline.macs(node) * self._extra_rows[node, 0] / fixed_shape(node.input())[cut.inputs[0].axis]
            elif rows := self.repeated_rows.get(node):
                total += timeline.macs(node) * rows / cut.size
        return total

    def time(self, pitch: Fraction) -> float:
        """What tiling adds to the time of a run."""
        once, per_step = self._times
        return once + per_step * self.steps(pitch)

    @cached_property
    def _times(self) -> tuple[float, float]:
        section, size = self.section, self.section.timeline.size
        sources = [value for value in section.reads if not section.makes(value) and value.const is None]
        shuffled = sum(size(value) for value in (*self.kept_rows, *sources, *section.exits))
        traffic = sum(size(node.output) * rows / section.cuts[node].size for node, rows in self.repeated_rows.items())
        for node, cut in section.cuts.items():
            read_whole = (value for position, value in enumerate(node.inputs) if value and position not in cut.inputs)
            traffic += sum(map(size, read_whole)) + (size(node.output) if cut.axis is None else 0)
        nodes = len(section.cuts) + len(sources) + 2 * len(self.kept_rows)
        per_step = nodes * NODE_TIME + traffic * TRAFFIC_TIME_PER_BYTE + self._macs_per_step
        return shuffled * SHUFFLE_TIME_PER_BYTE, per_step


def _upper_envelope(loads: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """Those that are not below another at every pitch."""
    envelope: list[tuple[float, int]] = []
    for fixed, scaled in sorted(loads, reverse=True):
        if not envelope or scaled > envelope[-1][1]:
            envelope.append((fixed, scaled))
    return envelope
