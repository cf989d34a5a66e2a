"""When each tensor is written and when it is last needed, on one clock for a graph and all its subgraphs."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from onnx import TensorProto

from optimizer.graph import Graph, Node, Value
from optimizer.memory.liveness import last_uses

_MAX_ELEMENTS = 1 << 40

Orders: TypeAlias = Mapping[Graph, list[Node]]
"""Orders to try in place of those that these graphs have."""


class Lifetimes:
    """A subgraph's steps follow its node's, and end with one for its sink, at which its results are handed over."""

    def __init__(self, graph: Graph, orders: Orders | None = None) -> None:
        self._orders = orders or {}
        self.steps: list[Node] = []
        self.first: dict[Value, int] = {}
        """The step that writes each tensor that is no constant and has a fixed size."""
        self.unplanned: dict[Value, str] = {}
        """The tensors that can have no address, and why."""
        self._needs: list[Sequence[Value | None]] = []
        self._visit(graph, 0)
        ends = last_uses([*self._needs, graph.outputs])
        self.last = {value: ends.get(value, step) for value, step in self.first.items()}
        """The last step that needs it. The model's outputs last beyond the final step."""

    def _visit(self, graph: Graph, entered: int) -> None:
        for value in graph.required_inputs:
            self._define(value, entered)
        for node in self._orders.get(graph) or graph.nodes:
            step = len(self.steps)
            self.steps.append(node)
            self._needs.append(node.inputs)
            for value in node.outputs:
                if value.name and node.op != "Constant":
                    self._define(value, step)
            for subgraph in node.subgraphs:
                self._visit(subgraph, step)
                self.steps.append(subgraph.sink)
                # A body may run many times, so nothing that the node reads or writes is free before it is done.
                self._needs.append([*subgraph.inputs, *subgraph.outputs, *node.reads(), *node.outputs])

    def _define(self, value: Value, step: int) -> None:
        if reason := why_unplanned(value):
            self.unplanned[value] = reason
        else:
            self.first[value] = step


def why_unplanned(value: Value) -> str | None:
    if value.container is not None:
        return "it is a sequence, map or optional value"
    if value.dtype == TensorProto.STRING:
        return "it holds strings"
    if not value.dtype:
        return "its type is not known"
    if value.shape is None:
        return "its rank is not known before the model runs"
    elements = 1
    for dim in value.shape:
        if not isinstance(dim, int) or dim < 0:
            return "its size is not known before the model runs"
        elements *= dim or 1
    return f"it has more than {_MAX_ELEMENTS:,} elements" if elements > _MAX_ELEMENTS else None
