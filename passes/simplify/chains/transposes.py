"""Chains of Transposes, alone or mixed with reshapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(eq=False)
class _Factor:
    """A part of an axis that a chain never tears apart."""

    size: Dim


class _Layout:
    """Follows a tensor's elements through reshapes and Transposes, as an order of factors of its axes."""

    def __init__(self, shape: Shape) -> None:
        self.before = [_Factor(dim) for dim in shape if dim != 1]
        self.now = list(self.before)

    def transpose(self, shape: Shape, perm: Sequence[int]) -> bool:
        """Returns False if the axes of `shape` cut across the factors."""
        pending, axes = self.now[::-1], []
        for dim in shape:
            factors = []
            while dim != 1:
                if not pending:
                    return False
                factor = pending.pop()
                remaining = exact_quotient(dim, factor.size)
                if remaining is None:
                    if (rest := exact_quotient(factor.size, dim)) is None:
                        return False
                    pending.append(_Factor(rest))
                    self.before.insert(self.before.index(factor) + 1, pending[-1])
                    factor.size, remaining = dim, 1
                factors.append(factor)
                dim = remaining
            axes.append(factors)
        self.now = [factor for axis in perm for factor in axes[axis]]
        return not pending

    def runs(self) -> list[list[_Factor]]:
        """The longest runs of factors that stay together, in their first order."""
        runs: list[list[_Factor]] = []
        for factor in self.before:
            if runs and self.now.index(runs[-1][-1]) + 1 == self.now.index(factor):
                runs[-1].append(factor)
            else:
                runs.append([factor])
        return runs


def _axes_of(shape: Shape, factors: list[_Factor]) -> list[list[_Factor]] | None:
    """The factors of each axis of `shape`, if no factor spans two axes."""
    pending, axes = factors[::-1], []
    for dim in shape:
        axis: list[_Factor] = []
        while _size(axis) != dim:
            if not pending:
                return None
            axis.append(pending.pop())
        axes.append(axis)
    return None if pending else axes


def _size(factors: list[_Factor]) -> Dim:
    return math.prod(factor.size for factor in factors)


def _permutation_between(
    axes: list[list[_Factor]] | None, order: list[_Factor], wanted: Shape | None = None
) -> list[int] | None:
    """The order of `axes` that lists their factors in `order`, with those of size 1 placed to give `wanted`."""
    if axes is None:
        return None
    perm = sorted((axis for axis, factors in enumerate(axes) if factors), key=lambda axis: order.index(axes[axis][0]))
    if [factor for axis in perm for factor in axes[axis]] != order:
        return None
    units = [axis for axis, factors in enumerate(axes) if not factors]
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
    if before is None or after is None or 0 in before:
        return None
    layout = _Layout(before)
    for node in chain:
        shape = node.input(0).shape
        if node.op == "Transpose" and (shape is None or 0 in shape or not layout.transpose(shape, permutation(node))):
            return None
    best = None
    plans = _plans(layout, before, after)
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


def _plans(layout: _Layout, before: Shape, after: Shape) -> list[tuple[Shape, list[int]]]:
    """Shapes in which one Transpose does the chain's work, each with its permutation."""
    if layout.now == layout.before:
        return [(before, [])]
    plans = []
    if perm := _permutation_between(_axes_of(before, layout.before), layout.now, after):
        plans.append((before, perm))
    if back := _permutation_between(_axes_of(after, layout.now), layout.before):
        plans.append((tuple(after[axis] for axis in back), inverse(back)))
    runs = layout.runs()
    if perm := _permutation_between(runs, layout.now):
        plans.append((tuple(map(_size, runs)), perm))
    return plans
