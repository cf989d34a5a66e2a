"""Turning tilings into one patch."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from optimizer.graph import Graph, Node, Value
from optimizer.graph.operands import fixed_shape
from optimizer.ops.analyses.rounding import is_step, rounding_step_after
from optimizer.ops.cuts import Carry, Rows, Tile
from optimizer.rewrite import ANY_FEATURE, QUANTIZED_UNITS, Patch, require
from optimizer.rewrite.patch import Part

from ..sections.section import Section, demands
from ..sections.steps import Step, asked_of, plan_steps
from .builder import TileBuilder
from .pieces import Pieces, PlanePieces


class Tiling(NamedTuple):
    section: Section
    pitch: Fraction
    """The share of the rows that one step computes."""
    recomputed: frozenset[Node] = frozenset()
    """The nodes that compute the overlap of two tiles twice, so that it need not be kept."""


def tile_graph(graph: Graph, tilings: Sequence[Tiling], gates: bool) -> Patch:
    """A patch that carries out tilings, given in order. With `gates`, no runtime can run the steps out of order."""
    emitter = _Emitter(graph, gates)
    done = 0
    for tiling in tilings:
        for node in (*graph.nodes[done : tiling.section.start], *tiling.section.hoisted):
            emitter.keep(node)
        emitter.tile(tiling)
        done = tiling.section.stop
    for node in graph.nodes[done:]:
        emitter.keep(node)
    return emitter.finish()


class _Emitter:
    def __init__(self, graph: Graph, gates: bool) -> None:
        self._patch = Patch(graph).allow(ANY_FEATURE, QUANTIZED_UNITS)  # `cuts_of` has vetted each node
        self._builder = TileBuilder(self._patch)
        self._gates = gates
        self._turns: dict[Node, int] = {}
        """How many of the new nodes run before each node that is kept."""
        self._pieces: dict[Value, Pieces] = {}
        """A section's result stays in pieces until something needs it whole, which the next section may not."""
        self._wholes: dict[Value, Value] = {}
        self._carries: defaultdict[Node, Carry] = defaultdict(Carry)
        self._token: Value | None = None
        self._notes: list[str] = []

    def keep(self, node: Node) -> None:
        for value in node.reads():
            self._whole(value)
        self._turns[node] = len(self._patch.nodes)

    def tile(self, tiling: Tiling) -> None:
        section = tiling.section
        steps = plan_steps(section, tiling.pitch, tiling.recomputed)
        first, last = next(iter(section.cuts)), next(reversed(section.cuts))
        self._notes.append(f"'{first.label}' to '{last.label}' in {len(steps)} tiles")
        self._prepare(section, steps)
        gated = self._gates and _order_matters(section, steps, tiling.recomputed)
        self._token = None
        for number, step in enumerate(steps):
            made_before = len(self._patch.nodes)
            for node in step:
                self._builder.suffix = f"{section.timeline.position[node]}@{number}"
                self._keep_results(tiling, node, step, self._compute(section, node, step))
            for value in section.reads.keys() & self._pieces.keys():
                self._pieces[value].end_step()
            if gated and number + 1 < len(steps):
                self._token = self._builder.token(_last_results(self._patch.nodes[made_before:]))
        for value in section.exits:
            if value not in self._pieces and _meets_a_step(section, value):
                self._patch.parts.append(Part(value, (), self._whole(value)))
            if value.is_output or value not in self._pieces:
                self._patch.replace(value, self._whole(value))
        self._patch.remove_unused(*section.cuts)

    def finish(self) -> Patch:
        turns = self._turns | {node: turn for turn, node in enumerate(self._patch.nodes)}
        self._patch.note = "; ".join(self._notes)
        return self._patch.reorder(sorted(turns, key=turns.__getitem__))

    def _prepare(self, section: Section, steps: list[Step]) -> None:
        """Join what the tiles need whole, and tell all other pieces where they will be divided."""
        for node, cut in section.cuts.items():
            for value, axis in demands(node, cut):
                if value in self._pieces and axis != self._pieces[value].axis:
                    self._whole(value)
            for value in node.outputs:
                if cut.axis is not None and value.name and section.timeline.is_joined_by_planes(value, cut.axis):
                    self._pieces[value] = PlanePieces(self._builder, cut.axis, value)
                elif cut.axis is not None and value.name:
                    self._pieces[value] = Pieces(self._builder, cut.axis)
        for value in section.reads:
            if value in self._pieces:
                self._pieces[value].wanted_bounds = _bounds(section, value, steps)

    def _compute(self, section: Section, node: Node, step: Step) -> list[Value]:
        cut = section.cuts[node]
        waits_already = any(node.input(position).producer in step for position in cut.inputs)
        inputs = [value and self._wholes.get(value, value) for value in node.inputs]
        given = []
        for position, reach in cut.inputs.items():
            value = node.input(position)
            rows = reach.rows(step[node], fixed_shape(value)[reach.axis])
            given.append(rows)
            if value in self._pieces:
                part = self._pieces[value].take(rows)
                if self._token is not None and not waits_already:
                    part = self._builder.slice_after(self._token, part, reach.axis, Rows(0, rows.length))
            elif self._token is not None:
                part = self._builder.slice_after(self._token, self._whole(value), reach.axis, rows)
            else:
                part = self._builder.slice(self._whole(value), reach.axis, rows)
            inputs[position] = part
        return cut.build(Tile(self._builder, node, inputs, step[node], given[0], self._carries[node]))

    def _keep_results(self, tiling: Tiling, node: Node, step: Step, results: list[Value]) -> None:
        cut, rows = tiling.section.cuts[node], step[node]
        for value, result in zip(node.outputs, results, strict=False):
            if not value.name:
                continue
            shape = tuple(rows.length if axis == cut.axis else size for axis, size in enumerate(fixed_shape(value)))
            require(result.shape == shape, f"a tile of '{node.label}' would have the shape {result.shape}, not {shape}")
            if cut.axis is None:
                so_far = self._wholes.get(value)
                self._wholes[value] = result if so_far is None else self._builder.op(cut.combine, so_far, result)
            else:
                if node in tiling.recomputed:
                    self._pieces[value].restart(rows.start, _bounds(tiling.section, value, [step]))
                self._pieces[value].append(result, rows)
                if _meets_a_step(tiling.section, value):
                    place = (*[slice(None)] * cut.axis, slice(*rows))
                    self._patch.parts.append(Part(value, place, result))

    def _whole(self, value: Value) -> Value:
        if value in self._pieces:
            self._wholes[value] = self._pieces.pop(value).join()
            self._patch.replace(value, self._wholes[value])
        return self._wholes.get(value, value)


def _meets_a_step(section: Section, value: Value) -> bool:
    """Whether it is the section's last value before a step. A kernel may sum a tile in another order than the whole."""
    is_read_by_step = any(is_step(*use) for use in value.uses)
    return is_read_by_step or (value in section.exits and rounding_step_after(value) is not None)


def _bounds(section: Section, value: Value, steps: list[Step]) -> list[int]:
    return sorted({bound for step in steps for rows in asked_of(section, value, step) for bound in rows})


def _order_matters(section: Section, steps: list[Step], recomputed: frozenset[Node]) -> bool:
    """Whether anything but the one result passes from step to step."""
    if len(section.ends) > 1 or any(cut.carries for cut in section.cuts.values()):
        return True
    return any(
        rows != step.get(value.producer)
        for value in section.reads
        if value.producer in section.cuts and value.producer not in recomputed
        for step in steps
        for rows in asked_of(section, value, step)
    )


def _last_results(nodes: list[Node]) -> list[Value]:
    """One result of each of these nodes that none of the others reads."""
    read = {value for node in nodes for value in node.inputs}
    return [[value for value in node.outputs if value.name][-1] for node in nodes if read.isdisjoint(node.outputs)]
