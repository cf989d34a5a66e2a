"""Groups of constant nodes, and what folding each would do to the size of the file."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from optimizer.graph import Node, Value
from optimizer.graph.order import reachable

_TENSOR_HEADER_BYTES = 16
_CONSTANT_NODE_BYTES = 28
_WEIGHT_BYTES = 256
"""A constant of this size is a weight. Smaller ones are axes, shapes and scalars, which everything shares."""


class Group:
    """Constant nodes, in order, that are folded together or not at all."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        reads = Counter(value for node in nodes for value in node.inputs if value is not None)
        self.results = [value for node in nodes for value in node.outputs if len(value.uses) > reads[value]]
        """The values that something outside reads."""
        self._sources = [value for value in reads if value.const is not None]
        freed = sum(stored_bytes(value) for value in self._sources if len(value.uses) == reads[value])
        self.growth = sum(map(stored_bytes, self.results)) - freed - sum(map(node_bytes, nodes))
        """The bytes that the file would gain."""

    def copied_weight(self) -> Value | None:
        """A weight with several readers, if the growth amounts to another copy of it."""
        for value in self._sources:
            if len(value.uses) > 1 and _WEIGHT_BYTES <= (value.nbytes or 0) <= 2 * self.growth:
                return value
        return None


def result_bytes(value: Value) -> int | None:
    """The size of a node's result, or a bound on it where it depends on the input's values."""
    if value.nbytes is None and value.dtype and (node := value.made_by("Compress", "NonZero", "Unique")):
        source = node.input()
        return None if source.nbytes is None else 8 * source.nbytes * max(source.rank or 0, 1)
    return value.nbytes


def stored_bytes(value: Value) -> int:
    """What a value takes in the file as a constant, apart from its name."""
    if value.const is not None:
        return value.const.stored_bytes
    needs_node = value.graph.model.ir_version < 4 or value.is_output
    return (result_bytes(value) or 0) + _TENSOR_HEADER_BYTES + _CONSTANT_NODE_BYTES * needs_node


def node_bytes(node: Node) -> int:
    """At least what the node takes in the file, apart from the names of its outputs."""
    names = sum(len(value.name) + 2 for value in node.inputs if value is not None)
    return 4 + len(node.op) + len(node.name) + names + sum(each.ByteSize() for each in node.proto.attribute)


def without_expansions(nodes: Sequence[Node], slack: int) -> tuple[list[Node], list[Node]]:
    """Split constant nodes into those worth folding and those whose result is far larger than all it comes from.

    A large result that only folded nodes read is never stored, so it does not count.
    """
    members = set(nodes)
    worth: dict[Value, int] = {}  # an upper bound on what folding up to a value can free
    for node in nodes:
        for value in node.reads():
            if value not in worth:
                worth[value] = stored_bytes(value) if members.issuperset(value.readers) else 0
        total = min(node_bytes(node) + sum(worth[value] for value in set(node.reads())), 1 << 62)
        worth.update(dict.fromkeys(node.outputs, total))
    kept = []
    for node in reversed(nodes):
        stored = [value for value in node.outputs if not members.issuperset(value.readers)]
        if stored and sum(map(stored_bytes, stored)) > worth[node.output] + slack:
            members.remove(node)
            kept.append(node)
    return [node for node in nodes if node in members], kept


def connected_groups(nodes: Sequence[Node]) -> list[Group]:
    """Group nodes that feed one another, or that between them are the only readers of a weight."""
    members = set(nodes)
    number_of: dict[Node | Value, int] = {}

    def neighbours(item: Node | Value) -> list[Node | Value]:
        if isinstance(item, Node):
            return [value for value in (*item.reads(), *item.outputs) if value not in number_of]
        return [node for node in _joined_by(item, members) if node in members]

    grouped: dict[int, list[Node]] = {}
    for node in nodes:
        if node not in number_of:
            roots: list[Node | Value] = [node]
            number_of |= dict.fromkeys(reachable(roots, neighbours), len(grouped))
        grouped.setdefault(number_of[node], []).append(node)
    return [group for group in map(Group, grouped.values()) if group.results]


def _joined_by(value: Value, members: set[Node]) -> Collection[Node]:
    if value.const is None:
        return [value.producer, *value.readers] if value.producer else ()
    return value.readers if value.const.nbytes >= _WEIGHT_BYTES and members.issuperset(value.readers) else ()


def computable(nodes: Iterable[Node]) -> list[Node]:
    """Those of the nodes, in order, that read only constants and one another."""
    found: dict[Node, None] = {}
    for node in nodes:
        if all(value is None or value.const is not None or value.producer in found for value in node.inputs):
            found[node] = None
    return list(found)
