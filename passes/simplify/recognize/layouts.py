"""Following the batch, head, sequence and feature indices of a tensor through Reshapes and Transposes."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from optimizer.graph import Dim, Node, Shape, Value
from optimizer.graph.dims import exact_quotient
from optimizer.ops.arguments import permutation, reshape_target
from optimizer.ops.traits import RESHAPES
from optimizer.rewrite import Patch, Refusal

from .matching import scaling

HEADS, REPEATS = "h", "r"
"""The index of a head, and that of the query heads which share it."""

_LONGEST_CHAIN = 12


class Index(NamedTuple):
    name: str
    size: Dim


Layout: TypeAlias = tuple[tuple[Index, ...], ...]
"""For each axis, the indices that it holds, slowest first. An index of size 1 is left out."""


def make_layout(axes: str, **sizes: Dim) -> Layout:
    """From a description such as "b s hd", where the last axis holds two indices."""
    return tuple(tuple(Index(name, sizes[name]) for name in axis if sizes[name] != 1) for axis in axes.split())


class View(NamedTuple):
    """A tensor that holds the elements of interest in some layout."""

    value: Value
    layout: Layout
    freed: int = 0
    """How many nodes lose their last reader if this view is used in place of the first."""
    scale: float = 1.0
    """The factor that those nodes apply."""

    def size(self, name: str) -> Dim:
        return next((index.size for index in _flat(self.layout) if index.name == name), 1)


def origins(first: View, *, scales: bool = False, repeats: bool = False) -> list[View]:
    """`first`, and the tensors that it was made from by moving elements, or by scaling or repeating if allowed."""
    views, is_private = [first], True
    while len(views) < _LONGEST_CHAIN and (node := views[-1].value.producer):
        view, factor = views[-1], 1.0
        source = node.optional_input(0)
        layout: Layout | None = None
        if scales and (scaled := scaling(node)) and scaled[1] > 0:
            (source, factor), layout = scaled, view.layout
        elif source is None or source.shape is None:
            break
        elif node.op == "Transpose":
            order = permutation(node)
            layout = tuple(view.layout[order.index(axis)] for axis in range(len(order)))
        elif node.op in RESHAPES:
            layout = _regrouped(view.layout, source.shape)
        elif repeats and node.op in ("Expand", "Tile"):
            layout = _without_repeats(view.layout, source.shape)
        if layout is None or source is None:
            break
        is_private = is_private and len(view.value.uses) == 1
        views.append(View(source, layout, view.freed + is_private, view.scale * factor))
    return views


def destinations(first: View) -> list[View]:
    """`first`, and the tensors that are made from it, and from nothing else, by moving elements."""
    views = [first]
    while len(views) < _LONGEST_CHAIN and (node := views[-1].value.only_reader):
        layout = _layout_after(node, views[-1].layout)
        if layout is None:
            break
        views.append(View(node.output, layout, len(views)))
    return views


class Move(NamedTuple):
    """How to get from one layout to another."""

    cost: int
    """In nodes."""
    emit: Callable[[Patch, Value], Value]


def find_move(source: Layout, wanted: Layout) -> Move | None:
    """Nothing, one Reshape with a constant target, or one Transpose."""
    if source == wanted:
        return Move(0, lambda patch, value: value)
    if _flat(source) == _flat(wanted):
        with suppress(Refusal):
            target = reshape_target(_shape(source), _shape(wanted), None)  # Attention refuses empty tensors anyway
            return Move(1, lambda patch, value: patch.op("Reshape", value, shape=target))
    order: list[int] = []
    for held in wanted:
        order += [axis for axis, each in enumerate(source) if each == held and axis not in order][:1]
    if len(order) == len(source) == len(wanted):
        return Move(1, lambda patch, value: patch.op("Transpose", value, perm=order))
    return None


def _flat(layout: Layout) -> list[Index]:
    return [index for axis in layout for index in axis]


def _shape(layout: Layout) -> Shape:
    return tuple(math.prod(index.size for index in axis) for axis in layout)


def _layout_after(node: Node, layout: Layout) -> Layout | None:
    if node.op == "Transpose":
        return tuple(layout[axis] for axis in permutation(node))
    if node.op in RESHAPES and node.output.shape is not None:
        return _regrouped(layout, node.output.shape)
    return None


def _regrouped(layout: Layout, shape: Sequence[Dim]) -> Layout | None:
    """The layout of the same elements under another shape. Only the heads may be divided between two axes."""
    pending, axes = _flat(layout)[::-1], []
    may_divide = all(index.name != REPEATS for index in pending)
    for dim in shape:
        held = []
        while dim != 1:
            if not pending:
                return None
            index = pending.pop()
            if (rest := exact_quotient(dim, index.size)) is None:
                if not may_divide or index.name != HEADS or (repeats := exact_quotient(index.size, dim)) is None:
                    return None
                pending.append(Index(REPEATS, repeats))
                index, rest, may_divide = Index(HEADS, dim), 1, False
            held.append(index)
            dim = rest
        axes.append(tuple(held))
    return None if pending else tuple(axes)


def _without_repeats(layout: Layout, source: Shape) -> Layout | None:
    """The layout before a broadcast that gave each head to several neighbouring query heads."""
    if len(source) > len(layout):
        return None
    fastest = REPEATS if any(index.name == REPEATS for index in _flat(layout)) else HEADS
    padded = (1,) * (len(layout) - len(source)) + source
    axes = []
    for held, size, dim in zip(layout, _shape(layout), padded, strict=True):
        if dim != size and (dim != 1 or [index.name for index in held] != [fastest]):
            return None
        axes.append(held if dim == size else ())
    return tuple(axes[len(layout) - len(source) :])
