"""How the sizes of the inputs relate whenever the model runs, because a node fails otherwise.

That two inputs give their sizes the same name proves nothing: runtimes do not check it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce

from optimizer.graph.dims import Dim, Expr, Shape, depends_on_data, from_atom, plainest, polynomial, terms_of
from optimizer.graph.dims.order import arguments, broadcast
from optimizer.graph.ir import Demands, Node
from optimizer.graph.refusal import Contradiction
from optimizer.ops.floors import are_positive, is_certain_to_run


def agreed(node: Node, what: str, *dims: Dim) -> Dim:
    """The size that all of these must have for the node to run."""
    for dim in dims[1:]:
        note_equal(node, dims[0], dim)
    return common_size(what, *dims)


def common_size(what: str, *dims: Dim) -> Dim:
    """Like `agreed`, but it settles the node's own result only."""
    numbers = [dim for dim in dims if isinstance(dim, int)]
    if other := [number for number in numbers if number != numbers[0]]:
        raise Contradiction(f"{what} must be equal, but are {numbers[0]} and {other[0]}")
    return numbers[0] if numbers else plainest(*dims)


def note_equal(node: Node, left: Dim, right: Dim) -> None:
    """Record that the node fails unless the two are equal."""
    if left != right:
        terms = terms_of(left - right)
        more, less = (polynomial({m: sign * n for m, n in terms.items() if sign * n > 0}) for sign in (1, -1))
        note_equal_products(node, [more], [less])


def note_equal_products(node: Node, left: Sequence[Dim], right: Sequence[Dim]) -> None:
    """Record that the node fails unless the two have the same product."""
    graph = node.graph
    if graph.owner is not None or not is_certain_to_run(node):
        return
    (ours, our_divisors), (theirs, their_divisors) = (_factors(graph.demands, side) for side in (left, right))
    sides = [[*ours, *their_divisors], [*theirs, *our_divisors]]
    numbers = [math.prod(factor for factor in side if isinstance(factor, int)) for side in sides]
    first, second = (Counter(factor for factor in side if isinstance(factor, Expr)) for side in sides)
    if first == second or numbers[0] != numbers[1] or not numbers[0]:
        return
    one: list[Dim] = [*(first - second).elements()]
    other: list[Dim] = [*(second - first).elements()]
    is_filled = are_positive(graph, left) or are_positive(graph, right)
    if len(one) != len(other) or not (is_filled or (len(one) == 1 and are_positive(graph, first & second))):
        return
    if len(one) == 1 and _is_input_size(one[0]) and _is_input_size(other[0]):
        graph.demands.equal[one[0], other[0]] = None
    else:
        graph.demands.fitting.update(dict.fromkeys(_unwidened(one, other) or _unwidened(other, one)))


def _factors(demands: Demands, dims: Iterable[Dim]) -> tuple[list[Dim], list[Dim]]:
    """What the product of `dims` multiplies, and what it divides by."""
    factors: list[Dim] = []
    divisors: list[Dim] = []
    for dim in dims:
        if not isinstance(dim, Expr) or len(dim.terms) > 1:
            factors.append(dim)
            continue
        [(monomial, number)] = dim.terms.items()
        factors.append(number)
        for atom in monomial:
            if (factor := from_atom(atom)) in demands.whole_quotients and atom.kind == "floordiv":
                (top, under_top), (bottom, under_bottom) = (_factors(demands, [arg]) for arg in atom.args)
                factors += top + under_bottom
                divisors += bottom + under_top
            else:
                factors.append(factor)
    return factors, divisors


def _is_input_size(dim: Dim) -> bool:
    return isinstance(dim, Expr) and dim.atom is not None and dim.atom.kind == "input"


def _unwidened(wide: list[Dim], narrow: list[Dim]) -> list[tuple[Dim, Dim]]:
    """A broadcast is no smaller than its parts. So if the products are equal, none of these is larger either."""
    left, pairs = list(narrow), []
    for size in wide:
        parts = arguments("broadcast", size)
        match = next((each for each in left if set(arguments("broadcast", each)) < set(parts)), None)
        if match is None:
            return []
        left.remove(match)
        pairs += [(part, match) for part in parts if part not in arguments("broadcast", match)]
    return [pair for pair in pairs if not any(map(depends_on_data, pair))]


def narrowed(demands: Demands, shape: Shape) -> Shape:
    """The shape without the parts of its broadcasts that are known not to widen them."""
    return tuple(_narrowed(demands, dim) for dim in shape) if demands.fitting else shape


def _narrowed(demands: Demands, dim: Dim) -> Dim:
    if not isinstance(dim, Expr) or (atom := dim.atom) is None or atom.kind != "broadcast":
        return dim
    parts = list(atom.args)
    for small, large in demands.fitting:
        if small in parts and all(part in parts for part in arguments("broadcast", large)):
            parts.remove(small)
    return dim if len(parts) == len(atom.args) else reduce(broadcast, parts)


def broadcast_shapes(left: Shape, right: Shape) -> Shape:
    if left == right or not right:
        return left
    result = list(left if len(left) >= len(right) else right)
    for axis in range(-min(len(left), len(right)), 0):
        a, b = left[axis], right[axis]
        if isinstance(a, int) and isinstance(b, int) and a != b and a != 1 and b != 1:
            raise Contradiction(f"{list(left)} and {list(right)} do not broadcast")
        result[axis] = broadcast(a, b)
    return tuple(result)
