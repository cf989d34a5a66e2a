"""A small IR over the onnx protobufs. What it does not model stays in the protobuf and is written back as it was.

Once a model is loaded, only `optimizer.rewrite.apply` changes its structure, and only inference its shapes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, wraps
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, cast

from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TypeProto, ValueInfoProto

from optimizer.errors import ModelError
from optimizer.graph.attributes import decode_attribute
from optimizer.graph.blobs import BlobTable
from optimizer.graph.dims import Dim, Shape
from optimizer.graph.names import Names
from optimizer.graph.order import CycleError, in_dependency_order
from optimizer.graph.schemas import STANDARD_DOMAINS, attribute_defaults
from optimizer.graph.tensor import Tensor, byte_size

T = TypeVar("T")

SINK = "<outputs>"
"""The op of the pseudo-node that reads a graph's outputs, so that being an output counts as a use."""

MARK_PREFIX = "opt-mark/1 "
"""Starts the line of a node's doc_string that holds its mark. Every IR version has that field."""


class Value:
    """A graph input, an initializer or a node's output, with what has been proven about it."""

    __slots__ = ("const", "container", "data", "dtype", "graph", "name", "producer", "shape", "uses")

    def __init__(self, name: str, graph: Graph, producer: Node | None = None) -> None:
        self.name = name
        self.graph = graph
        self.producer = producer
        self.uses: dict[tuple[Node, int], None] = {}
        """Each reader and input position, in subgraphs too. An ordered set."""
        self.dtype = 0
        """A TensorProto data type; 0 if unknown or not a tensor."""
        self.shape: Shape | None = None
        self.const: Tensor | None = None
        """Set for Constant nodes and for initializers that the caller cannot override."""
        self.data: tuple[Dim, ...] | None = None
        """The flattened elements of a small integer tensor that is computed from shapes."""
        self.container: TypeProto | None = None
        """The type of a sequence, optional, map or sparse tensor."""

    def hold(self, tensor: Tensor) -> None:
        self.const, self.dtype, self.shape = tensor, tensor.dtype, tensor.shape

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        if self.shape is None or not all(isinstance(dim, int) for dim in self.shape):
            return None
        return cast("tuple[int, ...]", self.shape)

    @property
    def nbytes(self) -> int | None:
        shape = self.static_shape
        return None if shape is None or not self.dtype else byte_size(self.dtype, math.prod(shape))

    @property
    def readers(self) -> list[Node]:
        """The nodes that read this value, once each. A graph's sink is one of them if the value is an output."""
        return list({node: None for node, _ in self.uses})

    @property
    def only_reader(self) -> Node | None:
        """The one node that reads this value, if it is in the same graph and the value is no output."""
        uses = iter(self.uses)
        reader, _ = next(uses, (None, 0))
        if reader is None or reader.op == SINK or reader.graph is not self.graph:
            return None
        return reader if all(node is reader for node, _ in uses) else None

    @property
    def is_input(self) -> bool:
        return self in self.graph.inputs

    @property
    def is_output(self) -> bool:
        sink = self.graph.sink
        if len(sink.inputs) < len(self.uses):
            return self in sink.inputs
        return any(node is sink for node, _ in self.uses)

    @property
    def declaration(self) -> ValueInfoProto | None:
        """What the file says of the value's type. For an inner value it may be stale."""
        graph = self.graph
        if self.is_output:
            return graph.output_infos[graph.outputs.index(self)]
        return graph.inputs.get(self) or graph.value_infos.get(self.name)

    def made_by(self, *ops: str) -> Node | None:
        """The producer, if it is one of `ops`."""
        node = self.producer
        if node is None or node.op not in ops:
            return None
        if node.unfamiliar:
            node.model.matched[node] = None
        return node

    def __repr__(self) -> str:
        return f"<Value {self.name} {self.shape}>"


class Node:
    """One op. Its attributes and outputs never change; `apply` redirects its inputs."""

    __slots__ = (
        "_attrs",
        "alive",
        "first_inputs",
        "graph",
        "inputs",
        "name",
        "op",
        "outputs",
        "position",
        "proto",
        "stale",
        "subgraphs",
        "unfamiliar",
    )

    def __init__(self, op: str, proto: NodeProto, graph: Graph, inputs: Sequence[Value | None]) -> None:
        self.op = op
        """The op type, as `domain::Type` outside the standard domain."""
        self.proto = proto
        """Holds the attributes and metadata. The names and subgraphs in it are out of date."""
        self.name = proto.name
        self.graph = graph
        self.inputs = list(inputs)
        self.first_inputs = tuple(inputs)
        """The inputs that the node was made with, through which any past value can still be computed."""
        self.outputs: list[Value] = []
        """An output that the node leaves out is a value with an empty name."""
        self.subgraphs: tuple[Graph, ...] = ()
        """In the order of their attributes."""
        self.alive = False
        self.stale = False
        """Whether more has been learnt about an input since the outputs were inferred."""
        self.position = 0
        self.unfamiliar: tuple[str, ...] = ()
        """The attributes, inputs and outputs that rules were not written for. See `features`."""
        self._attrs: dict[str, Any] | None = None

    @property
    def model(self) -> Model:
        return self.graph.model

    @property
    def opset(self) -> int:
        """The version of the standard domain."""
        return self.graph.model.opset

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def label(self) -> str:
        """What to call the node in a message."""
        return self.name or next((value.name for value in self.outputs if value.name), self.op)

    @property
    def mark(self) -> str | None:
        """Why a lowering pass made this node. Other passes keep marked nodes."""
        _, found, rest = self.proto.doc_string.partition(MARK_PREFIX)
        return rest.partition("\n")[0] if found else None

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that are spelt out."""
        if self._attrs is None:
            blobs, subgraphs = self.model.blobs, iter(self.subgraphs) if self.subgraphs else None
            self._attrs = {each.name: decode_attribute(each, blobs, subgraphs) for each in self.proto.attribute}
        return self._attrs

    def attr(self, name: str, fallback: Any = None) -> Any:
        """An attribute, else its default at the model's opset, else `fallback`."""
        value = self.attrs.get(name)
        return attribute_defaults(self.op, self.opset).get(name, fallback) if value is None else value

    def input(self, index: int = 0) -> Value:
        """A required input."""
        value = self.inputs[index]
        assert value is not None, f"{self.label} lacks input {index}"
        return value

    def optional_input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def reads(self) -> list[Value]:
        """The inputs that are present, then the outer values that subgraphs capture. May hold repeats."""
        values = [value for value in self.inputs if value is not None]
        for subgraph in self.subgraphs:
            for node in (*subgraph.members, subgraph.sink):
                values += [value for value in node.reads() if value.graph is not subgraph]
        return values

    def __repr__(self) -> str:
        return f"<{self.op} {self.label}>"


class Demands(NamedTuple):
    """Relations between sizes without which a node would fail. Read them through `shapes.equalities`."""

    equal: dict[tuple[Dim, Dim], None]
    """Pairs of sizes of the inputs."""
    fitting: dict[tuple[Dim, Dim], None]
    """Pairs in which the first is 1 or equals the second."""
    whole_quotients: set[Dim]
    """Divisions that leave no remainder."""

    def copy(self) -> Demands:
        return Demands(dict(self.equal), dict(self.fitting), set(self.whole_quotients))


class Graph:
    def __init__(self, model: Model, proto: GraphProto, owner: Node | None = None) -> None:
        self.model = model
        self.proto = proto
        """Holds the name and metadata. Its nodes, initializers and interface are out of date."""
        self.owner = owner
        self.inputs: dict[Value, ValueInfoProto] = {}
        self.initializers: dict[Value, Tensor | SparseTensorProto] = {}
        self.output_infos: list[ValueInfoProto] = []
        self.value_infos: dict[str, ValueInfoProto] = {}
        """Types that the file declares for inner values. They may be stale, so they prove nothing."""
        self.floors: dict[Dim, int] = {}
        """Lower limits without which a node of this graph would fail. Read them through `shapes.floors`."""
        self.demands = Demands({}, {}, set())
        self.derived: dict[object, Value] = {}
        """The constants that `Patch.derived` has made, by key. Some may be gone."""
        self.sink = Node(SINK, NodeProto(), self, ())
        self.members: dict[Node, None] = {}
        """The nodes, in no meaningful order."""

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes in execution order. Linear in the graph's size after a change, so not for use in node rules."""
        order = sorted_nodes(self.members)
        for position, node in enumerate(order):
            node.position = position
        return order

    @cached_property
    def annotations(self) -> set[str]:
        """The initializers that `quantization_annotation` names as scales and zero points. No node need read them."""
        return {
            entry.value for each in self.proto.quantization_annotation for entry in each.quant_parameter_tensor_names
        }

    def forget_order(self) -> None:
        vars(self).pop("nodes", None)

    @property
    def outputs(self) -> list[Value]:
        return cast("list[Value]", self.sink.inputs)

    @property
    def required_inputs(self) -> list[Value]:
        """The inputs that have no default."""
        return [value for value in self.inputs if value not in self.initializers]

    def walk(self) -> list[Node]:
        """Every node, each followed by the nodes of its subgraphs."""
        nodes = []
        for node in self.nodes:
            nodes.append(node)
            for subgraph in node.subgraphs:
                nodes += subgraph.walk()
        return nodes

    def graphs(self) -> Iterator[Graph]:
        """This graph and all those nested in it, outer ones first."""
        yield self
        for node in self.nodes:
            for subgraph in node.subgraphs:
                yield from subgraph.graphs()

    def values(self) -> Iterator[Value]:
        """The values that this graph itself defines."""
        yield from self.required_inputs
        yield from self.initializers
        for node in self.nodes:
            yield from (value for value in node.outputs if value.name)


def sorted_nodes(members: Collection[Node]) -> list[Node]:
    """Order nodes of one graph by `position`, moving a node forward only to put it before a reader."""

    def producers(node: Node) -> list[Node]:
        values = node.reads() if node.subgraphs else node.inputs
        return [value.producer for value in values if value and value.producer and value.producer in members]

    try:
        return in_dependency_order(sorted(members, key=attrgetter("position")), producers)
    except CycleError as cycle:
        raise ModelError(f"the graph has a cycle: node '{cycle.args[0].label}' depends on its own result") from None


def standard_opset(header: ModelProto) -> int:
    return next((entry.version for entry in header.opset_import if entry.domain in STANDARD_DOMAINS), 0)


class Model:
    graph: Graph

    def __init__(self, header: ModelProto, blobs: BlobTable) -> None:
        self.header = header
        """Everything but the graph: opsets, functions, metadata."""
        self.blobs = blobs
        self.opset = standard_opset(header)
        self.value_names = Names()
        self.node_names = Names()
        self.changed = False
        self.has_marks = False
        self.has_unfamiliar = False
        self.is_quantized = False
        self.matched: dict[Node, None] = {}
        """The nodes that the running rule has matched, as far as that matters to `guards`."""
        self.analyses: dict[object, Any] = {}
        """What analyses of the whole model have found. The driver empties it before a sweep of a changed model."""
        self.rewired: list[tuple[Node, int]] = []
        """Each input that a rewrite has added or redirected, from which those analyses catch up."""

    @property
    def ir_version(self) -> int:
        return self.header.ir_version

    @property
    def opsets(self) -> dict[str, int]:
        return {entry.domain: entry.version for entry in self.header.opset_import} | {"": self.opset}


def once_per_sweep(analysis: Callable[[Model], T]) -> Callable[[Model], T]:
    """Keep the answer to a question about a whole model in `Model.analyses`."""

    @wraps(analysis)
    def remembered(model: Model) -> T:
        if analysis not in model.analyses:
            model.analyses[analysis] = analysis(model)
        found: T = model.analyses[analysis]
        return found

    return remembered
