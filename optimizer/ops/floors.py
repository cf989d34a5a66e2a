"""Lower limits on dimensions that hold whenever a graph runs to its end.

They belong to the graph whose node proved them, so what a branch or a loop body learns stays inside it.
"""

import math
from collections.abc import Iterable

from optimizer.graph.dims import Atom, Dim, Expr, bounds, from_atom, polynomial
from optimizer.graph.dims.order import at_most, maximum, minimum
from optimizer.graph.ir import Graph, Node


def is_certain_to_run(node: Node) -> bool:
    """Whether the node runs whenever its graph does. One that is only proposed, or is unread, need not."""
    return node.alive and any(value.uses for value in node.outputs)


def note_floor(node: Node, dim: Dim, floor: int) -> None:
    """Record that the node fails unless `dim >= floor`."""
    if not isinstance(dim, Expr) or not is_certain_to_run(node):
        return
    if bounds(dim)[0] >= floor:
        return
    offset = dim.terms.get((), 0)
    _raise_floor(node.graph, dim - offset, floor - offset)
    monomials = [monomial for monomial in dim.terms if monomial]
    if len(monomials) == 1 and floor > offset and dim.terms[monomials[0]] > 0:
        for atom in monomials[0]:
            if atom.bounds[0] == 0:
                _raise_floor(node.graph, from_atom(atom), 1)
            for part in atom.args if atom.kind == "broadcast" else ():
                note_floor(node, part, 1)


def _raise_floor(graph: Graph, dim: Dim, floor: int) -> None:
    graph.floors[dim] = max(floor, graph.floors.get(dim, floor))


def _noted(graph: Graph, dim: Dim) -> float:
    floor = graph.floors.get(dim, -math.inf)
    return floor if graph.owner is None else max(floor, _noted(graph.owner.graph, dim))


def lowest(graph: Graph, dim: Dim) -> float:
    """A number that `dim` is not below when `graph` runs."""
    if not isinstance(dim, Expr):
        return dim
    if dim.atom is not None:
        return _lowest_atom(graph, dim.atom)
    total: float = 0
    for monomial, factor in dim.terms.items():
        lows = [_lowest_atom(graph, atom) for atom in monomial] if factor > 0 else [-1]
        if min(lows, default=0) >= 0:
            total += min(factor * math.prod(lows), 2**64)
        else:
            total += bounds(polynomial({monomial: factor}))[0]
    offset = dim.terms.get((), 0)
    return max(total, _noted(graph, dim - offset) + offset)


def _lowest_atom(graph: Graph, atom: Atom) -> float:
    low = max(atom.bounds[0], _noted(graph, from_atom(atom)))
    if not atom.args:
        return low
    lows = [lowest(graph, arg) for arg in atom.args]
    if atom.kind != "floordiv":
        return max(low, max(lows) if atom.kind == "max" else min(lows))
    return max(low, lows[0] // lows[1]) if isinstance(atom.args[1], int) and lows[0] > -math.inf else low


def ordered(graph: Graph, small: Dim, large: Dim) -> bool:
    """Whether `small <= large` when `graph` runs."""
    if isinstance(small, int) and isinstance(large, Expr):  # the usual question, which needs no arithmetic
        return bounds(large)[0] >= small or lowest(graph, large) >= small or at_most(small, large)
    gap = large - small
    if not isinstance(gap, Expr):
        return gap >= 0
    return bounds(gap)[0] >= 0 or lowest(graph, gap) >= 0 or at_most(0, gap)


def are_positive(graph: Graph, dims: Iterable[Dim]) -> bool:
    return all(ordered(graph, 1, dim) for dim in dims)


def smaller(graph: Graph, a: Dim, b: Dim) -> Dim:
    return a if ordered(graph, a, b) else b if ordered(graph, b, a) else minimum(a, b)


def larger(graph: Graph, a: Dim, b: Dim) -> Dim:
    return a if ordered(graph, b, a) else b if ordered(graph, a, b) else maximum(a, b)


def truncated_quotient(graph: Graph, dividend: Dim, divisor: Dim) -> Dim | None:
    """Division that rounds towards zero. None if the divisor is 0 or its sign is unknown."""
    if divisor == 0:
        return None
    if not ordered(graph, 0, divisor):
        return truncated_quotient(graph, -dividend, -divisor) if ordered(graph, divisor, 0) else None
    quotient = dividend // divisor
    if ordered(graph, 0, dividend) or quotient * divisor == dividend:
        return quotient
    return larger(graph, dividend, 0) // divisor - larger(graph, -dividend, 0) // divisor
