"""The places where a node only moves data, so that two tensors could share memory. Policies choose among them."""

from typing import Literal, NamedTuple

from onnx import TensorProto

from optimizer.graph import Node, Refusal, Value
from optimizer.graph.operands import MOVED_ATTRIBUTES, operand
from optimizer.memory.layout import Ints, element_size, shape_of
from optimizer.memory.lifetimes import why_unplanned
from optimizer.ops.traits import RESHAPES, is_training

MOVERS = RESHAPES | {"Concat", "Pad", "Slice", "Split", "Identity", "Transpose", "Cast", "Dropout"}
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
    if node.op not in MOVERS or node.unfamiliar or not node.inputs or not node.outputs:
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
        moved = [axis for axis in node.attr("perm") or reversed(range(len(shape))) if shape[axis] != 1]
        return moved == sorted(moved)
    if node.op == "Dropout":
        return not is_training(node) and not any(value.name for value in node.outputs[1:])
    if node.op == "Cast" and source.dtype == TensorProto.FLOAT8E5M2:  # saturation turns its infinities into numbers
        return False
    return source.dtype == node.output.dtype


def _in_a_row(node: Node, parts: list[Value]) -> list[Ints]:
    starts = [0] * len(shape_of(parts[0]))
    axis = node.attr("axis", 1 if node.op == "Concat" else 0)
    result = []
    for part in parts:
        result.append(tuple(starts))
        starts[axis] += shape_of(part)[axis]
    return result


def _numbers(node: Node, name: str) -> Ints | None:
    """An operand that is constant, or computed from fixed shapes."""
    value = node.optional_input(MOVED_ATTRIBUTES[node.op][name].position)
    if value is not None and value.data is not None:
        numbers = tuple(item for item in value.data if isinstance(item, int))
        if len(numbers) == len(value.data):
            return numbers
    given: Ints | None = operand(node, name)
    return given


def _slice_starts(node: Node) -> Ints:
    shape = shape_of(node.input())
    if any(step != 1 for step in _numbers(node, "steps") or ()):
        raise Refusal("its step is not 1")
    begins = _numbers(node, "starts") or ()
    starts = [0] * len(shape)
    for axis, begin in zip(_numbers(node, "axes") or range(len(begins)), begins, strict=True):
        starts[axis] = max(begin + shape[axis], 0) if begin < 0 else begin
    return tuple(starts)


def _pad_starts(node: Node) -> Ints:
    if node.attr("mode") != "constant":
        raise Refusal("it does not pad with a constant")
    pads = _numbers(node, "pads")
    if pads is None or any(pad < 0 for pad in pads):
        raise Refusal("it crops as well as pads")
    starts = [0] * len(shape_of(node.input()))
    for axis, pad in zip(_numbers(node, "axes") or range(len(starts)), pads, strict=False):
        starts[axis] = pad
    return tuple(starts)
