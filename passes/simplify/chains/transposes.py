"""Chains of Transposes, alone or mixed with reshapes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from optimizer.graph import Dim, Node, Shape, Value
from optimizer.graph.dims import exact_quotient
from optimizer.ops.arguments import permutation
from optimizer.ops.traits import LAYOUT_OPS
from optimizer.rewrite import Patch, Refusal, rule
from optimizer.rewrite.reshapes import reshape_to

from ..facts import private_producer

_MAX_CHAIN = 6


def transpose(patch: Patch, source: Value, perm: Sequence[int]) -> Value:
    """Adds no node if no axis moves."""
    return source if list(perm) == sorted(perm) else patch.op("Transpose", source, perm=perm)


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


@rule("Transpose")
def merge_transposes(node: Node) -> Patch | None:
    """Transpose(Transpose(x, p), q) = Transpose(x, p[q]), which is x if no axis then moves."""
    inner = node.input(0).made_by("Transpose")
    if inner is None:
        return None
    patch, first = Patch(node), permutation(inner)
    return patch.replace(node.output, transpose(patch, inner.input(0), [first[axis] for axis in permutation(node)]))


class Index(NamedTuple):
    """An axis, or a factor of one."""

    name: str
    size: Dim


Layout: TypeAlias = tuple[tuple[Index, ...], ...]
"""For each axis, the indices that it holds, slowest first. An index of size 1 is left out."""


def laid_out(
    indices: list[Index], shape: Shape, name_parts: Callable[[str], tuple[str, str] | None] = lambda name: None
) -> Layout | None:
    """The indices, in this order, under a shape. One may be divided between two axes if its parts are given names."""
    pending, axes = indices[::-1], []
    for dim in shape:
        held = []
        while dim != 1:
            if not pending:
                return None
            index = pending.pop()
            if (rest := exact_quotient(dim, index.size)) is None:
                if (names := name_parts(index.name)) is None or (inner := exact_quotient(index.size, dim)) is None:
                    return None
                pending.append(Index(names[1], inner))
                index, rest = Index(names[0], dim), 1
            held.append(index)
            dim = rest
        axes.append(tuple(held))
    return None if pending else tuple(axes)


def layout_shape(layout: Layout) -> Shape:
    return tuple(math.prod(index.size for index in axis) for axis in layout)


def _order_after(chain: list[Node], before: Shape) -> list[Index] | None:
    """The factors of the first axes that the chain never tears apart. Their names sort in the order they began in."""
    order = [Index(f"{axis:02}", dim) for axis, dim in enumerate(before) if dim != 1]
    for node in chain:
        if node.op == "Transpose":
            shape = node.input(0).shape
            if shape is None or (axes := laid_out(order, shape, lambda name: (name + "a", name + "b"))) is None:
                return None
            order = [index for axis in permutation(node) for index in axes[axis]]
    return order


def _runs(first: list[Index], last: list[Index]) -> Layout:
    """The longest runs of indices that stay together, in their first order."""
    runs: list[tuple[Index, ...]] = []
    for index in first:
        if runs and last.index(runs[-1][-1]) + 1 == last.index(index):
            runs[-1] += (index,)
        else:
            runs.append((index,))
    return tuple(runs)


def _permutation_between(axes: Layout | None, order: list[Index], wanted: Shape | None = None) -> list[int] | None:
    """The order of `axes` that lists their indices in `order`, with those of size 1 placed to give `wanted`."""
    if axes is None:
        return None
    perm = sorted((axis for axis, held in enumerate(axes) if held), key=lambda axis: order.index(axes[axis][0]))
    if [index for axis in perm for index in axes[axis]] != order:
        return None
    units = [axis for axis, held in enumerate(axes) if not held]
    places = [axis for axis, dim in enumerate(wanted or ()) if dim == 1]
    for place, unit in zip(places if len(places) == len(units) else units, units, strict=True):
        perm.insert(place, unit)
    return perm


@rule(*LAYOUT_OPS)
def merge_layout_chain(node: Node) -> Patch | None:
    """A chain of reshapes and Transposes = one Transpose between two reshapes, any of which may not be needed."""
    chain = [node]
    while len(chain) < _MAX_CHAIN and (inner := private_producer(chain[0], 0, *LAYOUT_OPS)):
        chain.insert(0, inner)
    for start in range(len(chain) - 1):
        if any(each.op == "Transpose" for each in chain[start:]) and (patch := _shorten(chain[start:])):
            return patch
    return None


def _shorten(chain: list[Node]) -> Patch | None:
    source, last = chain[0].input(0), chain[-1]
    before, after = source.shape, last.output.shape
    if before is None or after is None or 0 in before or (order := _order_after(chain, before)) is None:
        return None
    best = None
    plans = _plans(order, before, after)
    if chain[0].op != "Transpose":  # among equals, keep the order in which attention and the like are recognized
        plans.sort(key=lambda plan: plan[0] == before)
    for middle, perm in plans:
        moved_shape = tuple(middle[axis] for axis in perm) or middle
        if (middle != before) + (perm != sorted(perm)) + (moved_shape != after) >= len(best.nodes if best else chain):
            continue
        patch = Patch(last)
        try:
            like = chain[0] if middle == chain[0].output.shape else None
            moved = transpose(patch, reshape_to(patch, source, middle, like), perm)
            patch.replace(last.output, reshape_to(patch, moved, after, last))
        except Refusal:
            continue
        if len(patch.nodes) < len(best.nodes if best else chain):
            best = patch
    return best


def _plans(last: list[Index], before: Shape, after: Shape) -> list[tuple[Shape, list[int]]]:
    """Shapes in which one Transpose puts the indices in this order, each with its permutation."""
    first = sorted(last)
    if first == last:
        return [(before, [])]
    plans = []
    if perm := _permutation_between(laid_out(first, before), last, after):
        plans.append((before, perm))
    if back := _permutation_between(laid_out(last, after), first):
        plans.append((tuple(after[axis] for axis in back), inverse(back)))
    runs = _runs(first, last)
    if perm := _permutation_between(runs, last):
        plans.append((layout_shape(runs), perm))
    return plans
