"""Whether some property of a value can reach a node that is sensitive to it, however far downstream that is."""

from collections.abc import Callable
from typing import NamedTuple

from optimizer.graph.ir import SINK, Model, Node, Value

InputTest = Callable[[Node, int], bool]


class Sensitivity(NamedTuple):
    """Neither test is asked about the nodes that own subgraphs, which carry everything."""

    ops: frozenset[str]
    """The standard ops that may be sensitive to it."""
    observes: InputTest
    """Whether the node is sensitive to the property in this input."""
    carries: InputTest
    """Whether the node may hand it on from this input to a result."""

    def observer(self, value: Value) -> Node | None:
        """One such node. All the questions of a sweep together take time linear in the model and its rewrites."""
        model = value.graph.model
        if self not in model.analyses:
            model.analyses[self] = _Search(self, model)
        search: _Search = model.analyses[self]
        search.catch_up(model.rewired)
        return search.observers.get(value)


class _Search:
    """Works backwards from the observers. It never takes a finding back, which errs on the safe side."""

    def __init__(self, sensitivity: Sensitivity, model: Model) -> None:
        self.observers: dict[Value, Node] = {}
        self._sensitivity = sensitivity
        self._leading: dict[Node, Node] = {}
        """The nodes that have an observed result."""
        self._seen = len(model.rewired)
        nodes = [node for node in model.graph.walk() if node.op in sensitivity.ops or "::" in node.op]
        self._visit([(node, index) for node in nodes for index in range(len(node.inputs))])

    def catch_up(self, rewired: list[tuple[Node, int]]) -> None:
        fresh, self._seen = rewired[self._seen :], len(rewired)
        self._visit(fresh)

    def _visit(self, uses: list[tuple[Node, int]]) -> None:
        for node, index in uses:
            value = node.inputs[index]
            if value is None or value in self.observers or not (observer := self._through(node, index)):
                continue
            self.observers[value] = observer
            source = value.producer or (value.graph.owner if value.is_input else None)
            if source is not None and source not in self._leading:
                self._leading[source] = observer
                for reader in (source, *(body.sink for body in source.subgraphs)):
                    uses += [(reader, position) for position in range(len(reader.inputs))]

    def _through(self, node: Node, index: int) -> Node | None:
        if node.op == SINK:
            return self._leading.get(node.graph.owner) if node.graph.owner else None
        if node.subgraphs:
            return self._leading.get(node)
        if self._sensitivity.observes(node, index):
            return node
        return self._leading[node] if node in self._leading and self._sensitivity.carries(node, index) else None
