"""Following the batch, head, sequence and feature indices of a tensor through Reshapes and Transposes."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from optimizer.graph import Dim, Shape, Value
from optimizer.ops.arguments import permutation, reshape_target
from optimizer.ops.traits import RESHAPES
from optimizer.rewrite import Patch, Refusal

from ..chains.transposes import Index, Layout, laid_out, layout_shape
from .matching import scaling

HEADS, REPEATS = "h", "r"
"""The index of a head, and that of the query heads which share it."""

_LONGEST_CHAIN = 12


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
        layout: Layout | None = None
        if node.op == "Transpose":
            layout = tuple(views[-1].layout[axis] for axis in permutation(node))
        elif node.op in RESHAPES and node.output.shape is not None:
            layout = _regrouped(views[-1].layout, node.output.shape)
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
            target = reshape_target(layout_shape(source), layout_shape(wanted), None)  # Attention takes no size of 0
            return Move(1, lambda patch, value: patch.op("Reshape", value, shape=target))
    order: list[int] = []
    for held in wanted:
        order += [axis for axis, each in enumerate(source) if each == held and axis not in order][:1]
    if len(order) == len(source) == len(wanted):
        return Move(1, lambda patch, value: patch.op("Transpose", value, perm=order))
    return None


def _flat(layout: Layout) -> list[Index]:
    return [index for axis in layout for index in axis]


def _regrouped(layout: Layout, shape: Shape) -> Layout | None:
    """The layout of the same elements under another shape. Only the heads may be divided between two axes."""
    indices = _flat(layout)
    parts = {} if any(index.name == REPEATS for index in indices) else {HEADS: (HEADS, REPEATS)}
    return laid_out(indices, shape, parts.get)


def _without_repeats(layout: Layout, source: Shape) -> Layout | None:
    """The layout before a broadcast that gave each head to several neighbouring query heads."""
    if len(source) > len(layout):
        return None
    fastest = REPEATS if any(index.name == REPEATS for index in _flat(layout)) else HEADS
    padded = (1,) * (len(layout) - len(source)) + source
    axes = []
    for held, size, dim in zip(layout, layout_shape(layout), padded, strict=True):
        if dim != size and (dim != 1 or [index.name for index in held] != [fastest]):
            return None
        axes.append(held if dim == size else ())
    return tuple(axes[len(layout) - len(source) :])
