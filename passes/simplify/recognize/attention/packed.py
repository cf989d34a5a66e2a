"""Attention on queries, keys and values that one projection computes side by side."""

from typing import NamedTuple

from optimizer.graph import Node, Value
from optimizer.ops.arguments import axis_of

from ...chains.transposes import Index, Layout
from ...pieces import piece_of
from ..layouts import HEADS, View, make_layout, origins

_PART = Index("p", 3)


class Packed(NamedTuple):
    source: Value
    """Of shape [batch, position, 3 * heads * features]."""
    places: list[int]
    """Which third is the queries, the keys and the values."""
    scale: float


class _Third(NamedTuple):
    cut: Node
    place: int
    layout: Layout
    """That of the tensor which it is cut from."""


def find_packed(query: View, key: View, value: View) -> Packed | None:
    """The tensor that is split into heads first and only then into the three, if nothing else needs those steps."""
    chains = [origins(query, scales=True), origins(key, scales=True), origins(value)]
    thirds = [third for views in chains if views[-1].freed == len(views) - 1 and (third := _third(views[-1]))]
    if len(thirds) < 3 or sorted(third.place for third in thirds) != [0, 1, 2]:
        return None
    whole, cuts = thirds[0].cut.input(), [third.cut for third in thirds]
    if set(whole.readers) != set(cuts) or any(third.layout != thirds[0].layout for third in thirds):
        return None
    wanted = make_layout("b s phd", b=query.size("b"), s=query.size("s"), p=3, h=query.size(HEADS), d=query.size("d"))
    for view in origins(View(whole, thirds[0].layout))[1:]:
        if view.layout == wanted:
            return Packed(view.value, [third.place for third in thirds], chains[0][-1].scale * chains[1][-1].scale)
    return None


def _third(view: View) -> _Third | None:
    cut = view.value.made_by("Gather", "Slice", "Split")
    if cut is None or len(view.value.uses) != 1 or (shape := cut.input().shape) is None:
        return None
    index = cut.input(1).const if cut.op == "Gather" else None
    if index is not None and not index.shape:
        axis, place, rest = axis_of(cut), int(index.array()) % 3, 0
    elif cut.op == "Split" and len(cut.outputs) == 3:
        axis, place, rest = axis_of(cut), cut.outputs.index(view.value), 1
    elif piece := piece_of(cut):
        axis, place, rest = piece.axis, piece.start, 1
    else:
        return None
    if shape[axis] != 3 or any(view.layout[axis : axis + rest]):
        return None
    return _Third(cut, place, (*view.layout[:axis], (_PART,), *view.layout[axis + rest :]))
