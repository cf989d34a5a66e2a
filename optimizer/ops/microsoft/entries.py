"""What the entries of this domain share."""

from collections.abc import Callable, Mapping

from optimizer.graph import Node, Shape, Value, require
from optimizer.graph.operands import known_shape
from optimizer.ops.cuts import Cut
from optimizer.ops.registry import OPS, Op, register


def add(names: str, entry: Op) -> None:
    ops = [f"com.microsoft::{name}" for name in names.split()]
    register([op for op in ops if op not in OPS], entry._replace(is_deterministic=True))  # a user's own entry stays


def type_of(index: int) -> Callable[[Node], int]:
    return lambda node: node.input(index).dtype


def with_shapes(node: Node, shapes: Mapping[int, Shape]) -> Node:
    """A stand-in for the node, whose inputs at these places have other shapes."""
    inputs = list(node.inputs)
    for index, shape in shapes.items():
        inputs[index] = value = Value("", node.graph)
        value.shape = shape
    twin = Node(node.op, node.proto, node.graph, inputs)
    twin.outputs, twin.alive = node.outputs, node.alive
    return twin


def channels_last(entry: Op, by_default: bool = False, inputs: tuple[int, ...] = (0,)) -> Op:
    """The entry of an op on images, for one whose `inputs` and result may have their channels on the last axis."""

    def shape(node: Node) -> Shape | list[Shape | None] | None:
        assert entry.shape is not None
        if not node.attr("channels_last", by_default):
            return entry.shape(node)
        given = {index: known_shape(node.input(index)) for index in inputs}
        found = entry.shape(with_shapes(node, {index: (s[0], s[-1], *s[1:-1]) for index, s in given.items()}))
        first = found[0] if isinstance(found, list) else found
        return first and (first[0], *first[2:], first[1])

    def cut(node: Node, axis: int) -> Cut:
        assert entry.cut is not None
        require(not node.attr("channels_last", by_default), "it has its channels on the last axis")
        return entry.cut(node, axis)

    return entry._replace(shape=shape, cut=cut)
