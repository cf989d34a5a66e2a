"""The places where a node only moves data, so that two tensors could share memory. Policies choose among them."""

from typing import Literal, NamedTuple

from onnx import TensorProto

from optimizer.graph import Node, Refusal, Value, require
from optimizer.memory.layout import Ints, element_size, shape_of
from optimizer.memory.lifetimes import why_unplanned
from optimizer.ops.arguments import axis_of, pads_of, pads_operand, permutation, ranges_of
from optimizer.ops.traits import LAYOUT_OPS, is_training

VIEWABLE = LAYOUT_OPS | {"Cast", "Concat", "Dropout", "Identity", "Pad", "Slice", "Split"}
"""The ops that can have edges."""


class Edge(NamedTuple):
    """`node` moves the elements of `source` into `result`."""

    node: Node
    kind: Literal["join", "crop", "reshape"]
    """A join puts the source into a region of the result. A crop takes the result from a region of the source."""
    slot: int
    """Which input of a join, or which output of a crop."""
    source: Value
    result: Value
    starts: Ints | None = None
    """The index at which the region begins."""
    obstacle: str | None = None
    """Why no policy can do without this copy."""

    @property
    def part(self) -> Value:
        return self.source if self.kind == "join" else self.result

    @property
    def whole(self) -> Value:
        return self.result if self.kind == "join" else self.source


def is_marked_copy(node: Node | None) -> bool:
    """Whether the node is a copy that a pass has put there on purpose."""
    return node is not None and node.op == "Identity" and node.mark is not None


def edges_of(node: Node) -> list[Edge]:
    """The node's edges that move at least one element between tensors of fixed size."""
    if node.op not in VIEWABLE or node.unfamiliar or not node.inputs or not node.outputs:
        return []
    sources = node.inputs if node.op == "Concat" else node.inputs[:1]
    results = node.outputs if node.op == "Split" else node.outputs[:1]
    if any(value is None or why_unplanned(value) for value in (*sources, *results)):
        return []
    return [
        edge._replace(obstacle=obstacle) if (obstacle := _obstacle(edge)) else edge
        for edge in _raw_edges(node)
        if 0 not in shape_of(edge.part) and edge.result.name
    ]


def _raw_edges(node: Node) -> list[Edge]:
    source, result = node.input(), node.output
    if node.op == "Concat":
        parts = [node.input(slot) for slot in range(len(node.inputs))]
        return [Edge(node, "join", slot, parts[slot], result, at) for slot, at in enumerate(_in_a_row(node, parts))]
    if node.op == "Split":
        parts = node.outputs
        return [Edge(node, "crop", slot, source, parts[slot], at) for slot, at in enumerate(_in_a_row(node, parts))]
    if node.op in ("Pad", "Slice"):
        edge = Edge(node, "join" if node.op == "Pad" else "crop", 0, source, result)
        try:
            return [edge._replace(starts=_pad_starts(node) if node.op == "Pad" else _slice_starts(node))]
        except Refusal as refusal:
            return [edge._replace(obstacle=refusal.reason)]
    return [Edge(node, "reshape", 0, source, result)] if _keeps_bytes(node) else []


def _obstacle(edge: Edge) -> str | None:
    source = edge.source
    if edge.obstacle:
        return None
    if source.const is not None or source in source.graph.initializers or source.made_by("Constant"):
        return f"'{source.name}' is a constant"
    if source.graph is not edge.node.graph:
        return f"'{source.name}' belongs to an outer graph"
    if not element_size(source.dtype, None):
        return "its elements are smaller than a byte"
    if edge.node.op == "Identity" and (mark := edge.node.mark):
        return mark
    return None


def _keeps_bytes(node: Node) -> bool:
    source = node.input()
    if node.op == "Transpose":
        shape = shape_of(source)
        moved = [axis for axis in permutation(node) if shape[axis] != 1]
        return moved == sorted(moved)
    if node.op == "Dropout":
        return not is_training(node) and not any(value.name for value in node.outputs[1:])
    if node.op == "Cast" and source.dtype == TensorProto.FLOAT8E5M2:  # saturation turns its infinities into numbers
        return False
    return source.dtype == node.output.dtype


def _in_a_row(node: Node, parts: list[Value]) -> list[Ints]:
    starts, axis, result = [0] * len(shape_of(parts[0])), axis_of(node), []
    for part in parts:
        result.append(tuple(starts))
        starts[axis] += shape_of(part)[axis]
    return result


def _slice_starts(node: Node) -> Ints:
    ranges = ranges_of(node, but_whole=False)
    require(all(each.step == 1 for each in ranges.values()), "its step is not 1")
    sizes = enumerate(shape_of(node.input()))
    return tuple(ranges[axis].indices(size).start if axis in ranges else 0 for axis, size in sizes)


def _pad_starts(node: Node) -> Ints:
    require(node.attr("mode") == "constant", "it does not pad with a constant")
    pads = pads_of(node)
    require(min(pads_operand(pads), default=0) >= 0, "it crops as well as pads")
    return tuple(begin for begin, _ in pads)
