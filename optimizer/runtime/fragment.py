"""Making a model out of any nodes, past or present. Values are named by identity, since names change hands."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, TypeProto, helper

from optimizer.graph import Graph, Model, Node, Tensor, Value
from optimizer.graph.blobs import BlobTable
from optimizer.graph.proto.functions import FunctionKey, called_functions, function_key
from optimizer.graph.proto.read import subgraph_protos, without
from optimizer.graph.proto.write import Skeleton
from optimizer.graph.tensor import onnx_dtype
from optimizer.graph.wiring import Wiring, as_it_is, body_nodes


def stored_content(value: Value) -> Any:
    """The tensor or sparse tensor behind a constant or a default, else None."""
    return value.const or value.graph.initializers.get(value)


class Header:
    """What a model needs beside its graph, for nodes of `model` or of the original that it was made from."""

    def __init__(self, model: Model, original: Skeleton | None = None) -> None:
        original = original or Skeleton(model.header, model.blobs)
        self._proto = without(original.proto, "graph", "opset_import", "metadata_props", "training_info", "functions")
        opsets = {entry.domain: entry.version for entry in original.proto.opset_import if entry.domain != "ai.onnx"}
        self._proto.opset_import.extend(helper.make_opsetid(*entry) for entry in (opsets | model.opsets).items())
        # Initializers need not be inputs from version 4 on.
        self._proto.ir_version = max(self._proto.ir_version, model.ir_version, 4)
        self.functions = {function_key(function): function for function in original.proto.functions}
        self._blobs = original.blobs if self.functions else BlobTable()

    def new_model(self) -> Skeleton:
        return Skeleton(deepcopy(self._proto), self._blobs.copy())


class Fragment:
    """`nodes` of any graph, side by side in one main graph."""

    def __init__(
        self,
        header: Header,
        nodes: Sequence[Node],
        inputs: Mapping[Value, Any],
        outputs: Sequence[Value],
        wiring: Wiring = as_it_is,
        stamp: Callable[[Node, NodeProto], list[FunctionProto]] = lambda node, proto: [],
    ) -> None:
        """Whatever the nodes read is stored, in `inputs`, or made by them.

        `stamp` may change each node as it is written, and returns the functions that it then calls.
        """
        self.outputs = outputs
        self._wiring = wiring
        self._stamp = stamp
        self._serials = itertools.count()
        self.model = header.new_model()
        self._stamped: dict[FunctionKey, FunctionProto] = {}
        graph = self.model.proto.graph
        graph.name = "part"
        names: ChainMap[Value, str] = ChainMap()
        for value, content in inputs.items():
            graph.input.add(name=self._define(value, names), type=_container_type(value) or _type_of(content))
        self.feeds = {names[value]: content for value, content in inputs.items()}
        self._write_nodes(nodes, graph, names)
        for value in outputs:
            graph.output.add(name=names[value])
        functions = ChainMap(header.functions, self._stamped)
        self.model.proto.functions.extend(called_functions(graph.node, functions))

    def _define(self, value: Value, names: ChainMap[Value, str]) -> str:
        names[value] = name = f"v{next(self._serials)}"
        return name

    def _read(self, value: Value | None, names: ChainMap[Value, str]) -> str:
        if value is None:
            return ""
        if name := names.get(value):
            return name
        graph, stored = self.model.proto.graph, stored_content(value)
        names.maps[-1][value] = name = f"v{next(self._serials)}"
        if isinstance(stored, Tensor):
            stored.write_to(graph.initializer.add(), self.model.blobs)
            graph.initializer[-1].name = name
        elif stored is not None:
            graph.sparse_initializer.append(stored)
            graph.sparse_initializer[-1].values.name = name
        return name

    def _write_nodes(self, nodes: Sequence[Node], graph: GraphProto, names: ChainMap[Value, str]) -> None:
        for node in nodes:
            proto = graph.node.add()
            proto.CopyFrom(node.proto)
            proto.ClearField("name")
            proto.input[:] = [self._read(value, names) for value in self._wiring(node)]
            for attribute in proto.attribute:
                if attribute.HasField("t") and attribute.t.data_location == TensorProto.EXTERNAL:
                    node.attrs[attribute.name].write_to(attribute.t, self.model.blobs)
            for body, body_proto in zip(node.subgraphs, subgraph_protos(proto) if node.subgraphs else (), strict=True):
                self._write_body(body, body_proto, names.new_child())
            proto.output[:] = [self._define(value, names) if value.name else "" for value in node.outputs]
            self._stamped.update((function_key(each), each) for each in self._stamp(node, proto))

    def _write_body(self, body: Graph, proto: GraphProto, names: ChainMap[Value, str]) -> None:
        proto.Clear()
        proto.name = "body"
        for value, info in body.inputs.items():
            if value.const is None:
                proto.input.append(info)
                proto.input[-1].name = self._define(value, names)
        self._write_nodes(body_nodes(body, self._wiring), proto, names)
        taken = set()
        for output, info in zip(self._wiring(body.sink), body.output_infos, strict=True):
            name = self._read(output, names)
            if output not in names.maps[0] or name in taken:
                proto.node.add(op_type="Identity", input=[name], output=[name := f"v{next(self._serials)}"])
            taken.add(name)
            proto.output.append(info)
            proto.output[-1].name = name


def _container_type(value: Value) -> TypeProto | None:
    """A body's input may be declared optional although what it is given is not."""
    declared = value.graph.inputs.get(value)
    return declared.type if declared and declared.type.HasField("optional_type") else value.container


def _type_of(content: Any) -> TypeProto:
    if isinstance(content, list):
        return helper.make_sequence_type_proto(_type_of(content[0] if content else None))
    dtype = onnx_dtype(content.dtype) if isinstance(content, np.ndarray) else TensorProto.FLOAT
    return helper.make_tensor_type_proto(dtype, None)
