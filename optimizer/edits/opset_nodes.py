"""Converting one node to another opset."""

from functools import cache

import onnx
from onnx import NodeProto, defs, helper

from optimizer.edits.opset_adapters import ADAPTERS, Draft
from optimizer.errors import Refusal
from optimizer.graph import Model, Node, Value
from optimizer.graph.operands import MOVED_ATTRIBUTES
from optimizer.graph.schemas import accepts_dtype, attribute_defaults, attribute_types, find_schema
from optimizer.graph.tensor import dtype_name
from optimizer.graph.traits import RANDOM
from optimizer.shapes import infer_model

_NO_KERNEL_FROM = dict.fromkeys((*RANDOM, "GlobalLpPool", "MaxRoiPool", "RoiAlign"), 22) | {"Swish": 25}
"""The opset from which onnxruntime no longer loads an op. No other standard op can stand in for the random ones."""

_SCRATCH = "#"
"""Starts the names that a lone node's inputs and outputs have while onnx converts it."""


class NodeConverter:
    def __init__(self, model: Model, version: int) -> None:
        self.version = version
        self._model = model
        self._inferred = False
        self._results: dict[bytes, list[NodeProto]] = {}

    def convert(self, node: Node) -> list[NodeProto] | None:
        """The nodes that stand for this one at the new opset, or None if it stays as it is."""
        if node.opset < (limit := _NO_KERNEL_FROM.get(node.op, 0)) <= self.version:
            raise Refusal(f"onnxruntime cannot run that op from opset {limit} on; pass --opset {limit - 1}")
        old, new = find_schema(node.op, node.opset), find_schema(node.op, self.version)
        if old is None or (new is not None and new.since_version == old.since_version):
            return None
        if new is None:
            raise Refusal("that opset has no such op")
        if self.version < node.opset:
            self._require_dtypes(node)
        draft = Draft(node, self.version, self._infer)
        nodes = self._convert(draft, new)
        if draft.falls_below(11):
            nodes = nodes or draft.nodes()
            for made in nodes:
                if made.op_type == node.op:
                    _count_axes_from_the_front(made, node)
        return nodes

    def _convert(self, draft: Draft, new: defs.OpSchema) -> list[NodeProto] | None:
        node = draft.node
        if node.op in ADAPTERS and ADAPTERS[node.op](draft):
            return draft.nodes()
        if _extends(node.op, *sorted((node.opset, self.version))):
            if node.opset < self.version:
                return None
            _drop_newer_features(draft, new)
            return draft.nodes() if draft.is_edited else None
        if node.subgraphs:
            raise Refusal("its form changed between the two")
        return self._convert_with_onnx(draft)

    def _infer(self) -> None:
        """Most conversions need no shapes."""
        if not self._inferred:
            self._inferred = True
            infer_model(self._model)

    def _require_dtypes(self, node: Node) -> None:
        self._infer()
        schema = find_schema(node.op, self.version)
        assert schema is not None
        holds_containers = any(not kind.startswith("tensor") for each in schema.outputs for kind in each.types)
        if not holds_containers and any(value.container for value in node.outputs):
            raise Refusal("it gives only tensors there")
        for index, value in enumerate(node.inputs[: 1 if node.op in MOVED_ATTRIBUTES else schema.max_input]):
            if value and value.dtype and not accepts_dtype(node.op, self.version, index, value.dtype):
                raise Refusal(f"it does not take {dtype_name(value.dtype)} there")

    def _convert_with_onnx(self, draft: Draft) -> list[NodeProto]:
        node = draft.node
        if node.opset < 7:  # the old broadcasting is converted by looking at shapes
            self._infer()
        alone = _alone(draft)
        key = alone.SerializeToString()
        if key not in self._results:
            self._results[key] = _run_converter(alone, self.version)
        names = {"": ""}
        for role, values in (("in", node.inputs), ("out", node.outputs)):
            names |= {f"{_SCRATCH}{role}{index}": value.name for index, value in enumerate(values) if value}
        nodes = []
        for template in self._results[key]:
            is_main = f"{_SCRATCH}out0" in template.output
            made = NodeProto()
            made.CopyFrom(node.proto if is_main else template)
            made.op_type = template.op_type
            made.ClearField("attribute")
            made.attribute.extend(template.attribute)
            names |= {name: draft.fresh_name() for name in template.output if name not in names}
            made.input[:] = [names[name] for name in template.input]
            made.output[:] = [names[name] for name in template.output]
            nodes.append(made)
        return nodes


@cache
def _extends(op: str, older: int, newer: int) -> bool:
    """Whether the op has only gained types, attributes and optional inputs, so that old nodes stay as they are."""
    old, new = find_schema(op, older), find_schema(op, newer)
    assert old is not None and new is not None
    return (
        not new.deprecated
        and old.min_input >= new.min_input
        and old.max_input <= new.max_input
        and old.max_output <= new.max_output
        and attribute_types(op, older).items() <= attribute_types(op, newer).items()
        and attribute_defaults(op, older).items() <= attribute_defaults(op, newer).items()
    )


def _drop_newer_features(draft: Draft, schema: defs.OpSchema) -> None:
    node = draft.node
    if any(node.inputs[schema.max_input :]) or len(draft.proto.input) < schema.min_input:
        raise Refusal("it takes other inputs there")
    if len(node.outputs) > schema.max_output:
        raise Refusal("it has fewer outputs there")
    if len(node.inputs) > schema.max_input:
        del draft.proto.input[schema.max_input :]
    for name, setting in node.attrs.items():
        if name not in schema.attributes:
            if setting != attribute_defaults(node.op, node.opset).get(name):
                raise Refusal(f"it has no attribute '{name}' there")
            draft.set(name, None)


def _count_axes_from_the_front(proto: NodeProto, node: Node) -> None:
    """Negative axes came with opset 11."""
    rank = (node.output if node.op in ("OneHot", "Unsqueeze") else node.input()).rank if node.inputs else None
    for attribute in proto.attribute:
        if attribute.name in ("axis", "axes") and min([attribute.i, *attribute.ints]) < 0:
            if not rank:
                raise Refusal("it counts axes from the end of a tensor of unknown rank")
            attribute.ints[:] = [axis % rank for axis in attribute.ints]
            if attribute.i:
                attribute.i %= rank


def _alone(draft: Draft) -> onnx.ModelProto:
    """A model of just this node, without the names that would tell it from its like."""
    node = draft.node
    graph = onnx.GraphProto(name="alone")
    proto = graph.node.add(op_type=node.op, attribute=draft.proto.attribute)
    for index, value in enumerate(node.inputs):
        proto.input.append(f"{_SCRATCH}in{index}" if value else "")
        if value and index and value.const and value.const.blob is None and draft.version < node.opset:
            graph.initializer.append(onnx.numpy_helper.from_array(value.const.array(), proto.input[-1]))
        elif value:
            graph.input.append(_info(proto.input[-1], value))
    for index, value in enumerate(node.outputs):
        proto.output.append(f"{_SCRATCH}out{index}" if value.name else "")
        if value.name:
            graph.output.add(name=proto.output[-1])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", node.opset)])


def _info(name: str, value: Value) -> onnx.ValueInfoProto:
    shape = None if value.shape is None else [dim if isinstance(dim, int) else None for dim in value.shape]
    return helper.make_tensor_value_info(name, value.dtype or onnx.TensorProto.FLOAT, shape)


def _run_converter(alone: onnx.ModelProto, version: int) -> list[NodeProto]:
    from onnx.version_converter import convert_version

    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": version}
    try:
        graph = convert_version(alone, version).graph
        for node in graph.node:
            onnx.checker.check_node(node, context)
    except Exception as error:  # the C++ side raises several unrelated types
        detail = str(error).strip().partition("\n")[0].rpartition("failed: ")[2].rpartition("failed.: ")[2]
        raise Refusal(f"onnx's version converter says: {detail}") from error
    made = [tensor for tensor in graph.initializer if not tensor.name.startswith(_SCRATCH)]
    return [*(helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in made), *graph.node]
