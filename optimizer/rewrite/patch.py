"""A proposed change to a graph. Building one changes nothing; `apply` carries it out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from copy import deepcopy
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto

from optimizer.graph import Array, Dim, Graph, Node, Refusal, Shape, Tensor, Value, require
from optimizer.graph.attributes import encode_attribute
from optimizer.graph.ir import MARK_PREFIX
from optimizer.graph.operands import MOVED_ATTRIBUTES
from optimizer.graph.proto.read import remove_where
from optimizer.graph.schemas import accepts_dtype, attribute_types, find_schema
from optimizer.graph.tensor import dtype_name, numpy_dtype
from optimizer.ops.arguments import reshape_target
from optimizer.ops.features import note_features
from optimizer.shapes import infer_node

Marked = TypeVar("Marked", Node, Value)
Operand: TypeAlias = Value | Tensor | Array | None
"""An input of a new node. Tensors and arrays become initializers; None leaves an optional input out."""

ANY_FEATURE = "any feature"
"""For `Patch.allow`: the patch is right whatever its nodes compute."""
QUANTIZED_UNITS = "quantized units"
"""For `Patch.allow`: the patch may take the nodes of a quantized pattern apart."""


class Part(NamedTuple):
    """A new value that equals `old[place]` up to rounding, and that a rounding step follows."""

    old: Value
    place: tuple[slice, ...]
    new: Value


class Patch:
    """New nodes, and the old values that they replace. Whatever then has no reader is removed.

    A replacement must equal the value that it replaces, element for element. New nodes run where `anchor` ran, in the
    order in which they were made, and their outputs have inferred shapes at once.
    """

    def __init__(self, anchor: Node | Graph, note: str = "") -> None:
        self.anchor = anchor if isinstance(anchor, Node) else None
        self.graph = anchor.graph if isinstance(anchor, Node) else anchor
        self.note = note
        """What `--explain` says of this rewrite, beyond the rule's name."""
        self.nodes: list[Node] = []
        self.constants: dict[Value, Tensor] = {}
        self.replacements: dict[Value, Value] = {}
        self.rewirings: list[tuple[Value, Value, list[tuple[Node, int]]]] = []
        self.parts: list[Part] = []
        """Where verification may compare the two sides, before a step magnifies their rounding."""
        self.copied: dict[Node, None] = {}
        self.inlined: dict[Node | Value, str] = {}
        """The names that new nodes and values had in their subgraph."""
        self.unused: list[Node | Value] = []
        self.order: Sequence[Node] | None = None
        self.header_edits: list[Callable[[ModelProto], None]] = []
        self.claimed_shapes: dict[Value, Shape] = {}
        self.filled: list[Dim] = []
        self.allowed: set[str] = set()
        self.rule_names: Set[str] = frozenset()
        """`Rule.names` of the rule that proposes it."""

    def constant(self, content: Any, dtype: int | None = None) -> Value:
        """An initializer from a Tensor or from anything array-like, converted to the ONNX type `dtype` if given."""
        if not isinstance(content, Tensor):
            content = Tensor.from_array(np.asarray(content, numpy_dtype(dtype) if dtype else None))
        value = Value("", self.graph)
        value.hold(content)
        self.constants[value] = content
        return value

    def derived(self, key: Hashable, compute: Callable[[], Tensor | Array]) -> Value:
        """An initializer that all patches with this key share, so that tied weights stay tied.

        The key names the source values and all else that `compute` depends on.
        """
        value = self.graph.derived.get(key)
        if value is None or not (value in self.constants or value in self.graph.initializers):
            value = self.graph.derived[key] = self.constant(compute())
        return value

    def op(self, op: str, *inputs: Operand, name: str = "", **attributes: Any) -> Value:
        """Add a standard node with one output. See `node`."""
        return self.node(op, *inputs, name=name, **attributes).output

    def node(self, op: str, *inputs: Operand, outputs: int = 1, name: str = "", **attributes: Any) -> Node:
        """Add a standard node. Refuses if the model's opset lacks the op, an attribute, or the inputs' types.

        Attributes that are None are left out. Those that became inputs (`axes`, `split`, `pads`, `starts`, `min`, ...)
        may always be given as keywords, and take the form that the opset needs.
        """
        opset = self.graph.model.opset
        require(find_schema(op, opset), f"opset {opset} has no {op}", flag="--opset")
        node = self._add(op, NodeProto(op_type=op), inputs, name, attributes)
        for index, value in enumerate(node.inputs):
            if value and value.dtype and not accepts_dtype(op, node.opset, index, value.dtype):
                raise Refusal(f"{op} does not take {dtype_name(value.dtype)} at opset {node.opset}")
        return self._finish(node, [True] * outputs)

    def reshape(self, value: Value, shape: Sequence[Dim]) -> Value:
        """`value` under another shape. Dynamic sizes must stay on their axis, but for one."""
        require(0 not in shape, "its tensors are empty")
        if value.shape == tuple(shape):
            return value
        try:
            target = reshape_target(value.shape, shape, self.graph)
        except Refusal:
            raise Refusal("more than one of its sizes is dynamic", flag="--input-shape") from None
        return self.op("Reshape", value, shape=target)

    def copy(self, source: Node, inputs: Sequence[Operand] | None = None, name: str = "", **attributes: Any) -> Node:
        """Add a node like `source`, with other inputs or attributes. An attribute that is None is dropped."""
        return self._copy(source, source.inputs if inputs is None else inputs, name, attributes, {})

    def inline(
        self, body: Graph, arguments: Sequence[Value | None] = (), captures: Mapping[Value, Value] | None = None
    ) -> list[Value]:
        """Add a copy of a subgraph's nodes, with `arguments` for its inputs, and return the copy's outputs.

        `captures` maps outer values to those that the copy reads in their place.
        """
        copies: dict[Value, Value | None] = {**(captures or {}), **dict(zip(body.inputs, arguments, strict=False))}
        for value, stored in body.initializers.items():
            if not isinstance(stored, Tensor):
                raise Refusal("its subgraph has a sparse initializer")
            if value not in copies:
                copies[value] = constant = self.constant(stored)
                self.inlined[constant] = value.name
        for source in body.nodes:
            node = self._copy(source, [value and copies.get(value, value) for value in source.inputs], "", {}, copies)
            copies.update(zip(source.outputs, node.outputs, strict=True))
            self.inlined[node] = node.name
            self.inlined.update((new, old.name) for old, new in zip(source.outputs, node.outputs, strict=True))
        return [copies.get(value) or value for value in body.outputs]

    def mark(self, made: Marked, role: str) -> Marked:
        """Record in a new node, or in the producer of a new value, why it is there. Clean-up then keeps it."""
        node = made.producer if isinstance(made, Value) else made
        assert node is not None and not node.alive, "only a patch's own nodes can be marked"
        lines: list[str] = [line for line in node.proto.doc_string.splitlines() if not line.startswith(MARK_PREFIX)]
        node.proto.doc_string = "\n".join([*lines, MARK_PREFIX + " ".join(role.split())])
        return made

    def replace(self, old: Value, new: Value | Tensor | Array) -> Patch:
        """Make every reader of `old`, apart from this patch's own nodes, read `new`."""
        self.replacements[old] = new if isinstance(new, Value) else self.constant(new)
        return self

    def rewire(self, reader: Node, index: int, new: Value) -> Patch:
        """Make one input of one node read `new`, an equal value. Not to be combined with `replace`.

        For a graph's sink, `new` must be this patch's own, since it takes the output's name.
        """
        old = reader.input(index)
        uses = [use for use in old.uses if use[0] is reader] if reader is reader.graph.sink else [(reader, index)]
        self.rewirings.append((old, new, uses))
        return self

    def replace_each(self, old: Iterable[Value], new: Iterable[Value]) -> Patch:
        self.replacements.update(zip(old, new, strict=True))
        return self

    def replace_node(self, old: Node, new: Node) -> Patch:
        for old_value, new_value in zip(old.outputs, new.outputs, strict=False):
            if old_value.name:
                self.replace(old_value, new_value)
        return self

    def allow(self, *features: str) -> Patch:
        """Declare the patch right for nodes with these attributes, inputs or outputs, which are otherwise declined."""
        self.allowed.update(features)
        return self

    def refuse_empty(self, sizes: Sequence[Dim]) -> Patch:
        """Declare that the new nodes fail where one of these sizes of the inputs is 0, so that rules may rely on it."""
        self.filled += sizes
        return self

    def claim_shape(self, new: Value, shape: Shape) -> None:
        """State a shape that inference cannot prove. `apply` checks it, like the replacements, before it counts."""
        self.claimed_shapes[new] = shape

    def remove_unused(self, *items: Node | Value) -> Patch:
        """Remove these nodes and initializers if nothing reads them, and then whatever only they read."""
        self.unused += items
        return self

    def reorder(self, nodes: Sequence[Node]) -> Patch:
        """Run the graph's nodes, this patch's among them, in this order."""
        self.order = nodes
        return self

    def edit_header(self, edit: Callable[[ModelProto], None]) -> Patch:
        """Change the model's functions, opset imports or metadata."""
        self.header_edits.append(edit)
        return self

    def _copy(
        self,
        source: Node,
        inputs: Sequence[Operand],
        name: str,
        attributes: dict[str, Any],
        captures: Mapping[Value, Value | None],
    ) -> Node:
        proto = _copy_of(source.proto)
        remove_where(proto.attribute, lambda attribute: attribute.name in attributes)
        node = self._add(source.op, proto, inputs, name or source.name, attributes)
        node.subgraphs = tuple(_clone_graph(subgraph, node, dict(captures)) for subgraph in source.subgraphs)
        self.copied[source] = None
        self._finish(node, [bool(value.name) for value in source.outputs])
        for old, new in zip(source.outputs, node.outputs, strict=True):
            if source.op == "Constant" and old.const is not None:
                new.hold(old.const)
        return node

    def _add(self, op: str, proto: NodeProto, operands: Sequence[Operand], name: str, attrs: dict[str, Any]) -> Node:
        opset = self.graph.model.opset
        inputs = [item if item is None or isinstance(item, Value) else self.constant(item) for item in operands]
        kinds = attribute_types(op, opset)
        for key, setting in attrs.items():
            moved = MOVED_ATTRIBUTES.get(op, {}).get(key)
            if moved and opset >= moved.since:
                inputs += [None] * (moved.position + 1 - len(inputs))
                if setting is not None and not isinstance(setting, Value):
                    setting = self.constant(setting, moved.dtype or (inputs[0].dtype if inputs[0] else None))
                inputs[moved.position] = setting
            elif setting is not None and not (op == "Slice" and key == "steps" and set(setting) <= {1}):
                key = (moved and moved.old_name) or key
                if ("::" not in op and key not in kinds) or isinstance(setting, Value):
                    raise Refusal(f"{op} cannot take such a '{key}' at opset {opset}", flag="--opset")
                proto.attribute.append(encode_attribute(key, setting, kinds.get(key)))
        while len(inputs) > (2 if op == "Loop" else 0) and inputs[-1] is None:  # a Loop must list its first two
            inputs.pop()
        node = Node(op, proto, self.graph, inputs)
        node.name = name
        return node

    def _finish(self, node: Node, outputs_present: Sequence[bool]) -> Node:
        # `apply` names them; until then the name only says that the output is present.
        node.outputs = [Value("new" if present else "", self.graph, node) for present in outputs_present]
        note_features(node)
        if node.outputs:
            infer_node(node)
        self.nodes.append(node)
        return node


def replace_with_copy(node: Node, inputs: Sequence[Operand] | None = None, **attributes: Any) -> Patch:
    """A whole patch: the same node with other inputs or attributes."""
    patch = Patch(node)
    return patch.replace_node(node, patch.copy(node, inputs, **attributes))


def replace_with_op(node: Node, op: str, *inputs: Operand, **attributes: Any) -> Patch:
    """A whole patch: one new node for the first output."""
    patch = Patch(node)
    return patch.replace(node.output, patch.op(op, *inputs, **attributes))


def _copy_of(proto: NodeProto) -> NodeProto:
    """Leaves out the subgraphs' content, which the IR holds."""
    copy = deepcopy(proto)
    copy.ClearField("name")
    for attribute in copy.attribute:
        if attribute.type == AttributeProto.GRAPH:
            attribute.g.Clear()
    return copy


def _clone_graph(source: Graph, owner: Node, copies: dict[Value, Value | None]) -> Graph:
    """A detached copy that reads `copies` in place of the outer values they map. Its shapes are not inferred."""
    graph = Graph(source.model, source.proto, owner)

    def clone(value: Value, producer: Node | None = None) -> Value:
        copy = copies[value] = Value(value.name, graph, producer)
        if value.const is not None:
            copy.hold(value.const)
        return copy

    def mapped(values: Sequence[Value | None]) -> list[Value | None]:
        return [value and copies.get(value, value) for value in values]

    graph.inputs = {clone(value): info for value, info in source.inputs.items()}
    for value, stored in source.initializers.items():
        graph.initializers[(value.is_input and copies[value]) or clone(value)] = stored
    for position, original in enumerate(source.nodes):
        node = Node(original.op, original.proto, graph, mapped(original.inputs))
        node.name, node.position = original.name, position
        node.subgraphs = tuple(_clone_graph(subgraph, node, copies) for subgraph in original.subgraphs)
        node.outputs = [clone(value, node) for value in original.outputs]
        graph.members[node] = None
    graph.sink.inputs = mapped(source.outputs)
    graph.sink.first_inputs = tuple(graph.sink.inputs)
    graph.output_infos, graph.value_infos = source.output_infos, source.value_infos
    return graph
