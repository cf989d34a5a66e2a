"""Deciding which rows each node of a section computes in each step.

The ends of a section advance by the same share of their rows in every step. Every other node runs ahead by just what
its readers need, so the first steps only fill the pipeline.
"""

from collections.abc import Collection
from fractions import Fraction
from typing import TypeAlias

from optimizer.graph import Node, Value
from optimizer.graph.operands import fixed_shape
from optimizer.ops.cuts import Rows

from .section import Section

Step: TypeAlias = dict[Node, Rows]

_ONE = 1 << 20  # rows are counted in fixed point, so that early layers can advance while a late one stands still


def frontiers(section: Section, progress: Fraction) -> dict[Node, int]:
    """The row before which each node has got when the ends have done this share. It may lie outside the tensor."""
    exact: dict[Node, int] = {}
    rows: dict[Node, int] = {}
    for node, cut in reversed(section.cuts.items()):
        if node in section.ends:
            share = cut.size * _ONE * progress.numerator // progress.denominator
            exact[node] = max(share, exact.get(node, share))
        front = exact[node]
        if grid := section.grids.get(node):
            front = (front // _ONE + (grid.offset - front // _ONE) % grid.step) * _ONE
        rows[node] = front // _ONE
        for position, reach in cut.inputs.items():
            if (producer := node.input(position).producer) in section.cuts:
                needed = (front * reach.stride + reach.last * _ONE) // reach.factor
                needed = max(needed, reach.least * _ONE) if front >= _ONE else needed
                exact[producer] = max(needed, exact.get(producer, needed))
    for node, producer in section.eager.items():
        rows[node] = max(rows[node], rows[producer])
    return rows


def plan_steps(section: Section, pitch: Fraction, recomputed: Collection[Node]) -> list[Step]:
    """The rows that each node computes in each step. Recomputed nodes keep nothing from one step to the next."""
    fronts = [frontiers(section, Fraction(1))]
    while any(row > 0 for row in fronts[-1].values()):
        fronts.append(frontiers(section, 1 - len(fronts) * pitch))
    done = dict.fromkeys(section.cuts, 0)
    steps = []
    for front in reversed(fronts):
        step: Step = {}
        for node, cut in reversed(section.cuts.items()):
            if node in recomputed:
                if asked := asked_of(section, node.output, step):
                    step[node] = Rows(min(rows.start for rows in asked), max(rows.stop for rows in asked))
            elif (stop := min(front[node], cut.size)) > done[node]:
                is_sliver = 4 * stop <= cut.size * pitch and node not in section.ends
                if is_sliver and not any(asked_of(section, value, step) for value in node.outputs):
                    continue  # nothing reads these first few rows yet, so they go with the next
                step[node], done[node] = Rows(done[node], stop), stop
        if step:
            steps.append(dict(reversed(step.items())))
    return steps


def asked_of(section: Section, value: Value, step: Step) -> list[Rows]:
    return [
        reach.rows(step[reader], fixed_shape(value)[reach.axis])
        for reader, reach in section.reads.get(value, ())
        if reader in step
    ]
