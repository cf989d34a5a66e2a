"""Running one node, or a whole model, in onnxruntime, with random ops giving the same numbers in both."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, TypeProto, helper

from optimizer.graph import Model, Node, Tensor, Value
from optimizer.graph.proto.functions import FunctionKey, called_functions, function_key
from optimizer.graph.proto.read import subgraph_protos
from optimizer.graph.proto.write import Skeleton, model_to_skeleton, write_node
from optimizer.graph.tensor import onnx_dtype
from optimizer.ops.traits import RANDOM
from optimizer.runtime.child import RunError, Runtime


def run_model(model: Model, feeds: Mapping[str, Any], runtime: Runtime) -> list[Any]:
    return runtime.evaluate(_seeded(model_to_skeleton(model), model.opset), feeds)


def run_node(node: Node, arguments: Mapping[Value, Any], runtime: Runtime) -> dict[Value, Any]:
    """`arguments` has all that the node reads, apart from constants."""
    try:
        return _run_node(node, arguments, runtime, declare_shapes=True)
    except RunError:
        if not node.subgraphs:
            raise
        # Given the shapes, onnxruntime rejects a branch that does not fit them, even if it is not taken.
        return _run_node(node, arguments, runtime, declare_shapes=False)


def _run_node(node: Node, arguments: Mapping[Value, Any], runtime: Runtime, declare_shapes: bool) -> dict[Value, Any]:
    model = node.model
    proto = ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.header.opset_import)
    skeleton, graph = Skeleton(proto, model.blobs.copy()), proto.graph
    graph.name = "node"
    write_node(node, graph.node.add(), skeleton.blobs)
    proto.functions.extend(called_functions(graph.node, _functions_of(model)))
    for value in dict.fromkeys(node.reads()):
        if value in arguments:
            graph.input.add(name=value.name, type=_container_type(value) or _type_of(arguments[value], declare_shapes))
        elif isinstance(stored := value.const or value.graph.initializers[value], Tensor):
            stored.write_to(graph.initializer.add(), skeleton.blobs)
            graph.initializer[-1].name = value.name
        else:
            graph.sparse_initializer.append(stored)
    results = [value for value in node.outputs if value.name]
    for value in results:
        graph.output.add(name=value.name)
    feeds = {value.name: fed for value, fed in arguments.items()}
    return dict(zip(results, runtime.evaluate(_seeded(skeleton, model.opset), feeds), strict=True))


def _functions_of(model: Model) -> dict[FunctionKey, FunctionProto]:
    if _functions_of not in model.analyses:
        model.analyses[_functions_of] = {function_key(each): each for each in model.header.functions}
    functions: dict[FunctionKey, FunctionProto] = model.analyses[_functions_of]
    return functions


def _container_type(value: Value) -> TypeProto | None:
    """A body's input may be declared optional although what it is given is not."""
    declared = value.graph.inputs.get(value)
    return declared.type if declared and declared.type.HasField("optional_type") else value.container


def _type_of(content: Any, with_shape: bool) -> TypeProto:
    if isinstance(content, list) and content:
        return helper.make_sequence_type_proto(_type_of(content[0], with_shape=False))
    array = np.asarray(content)
    return helper.make_tensor_type_proto(onnx_dtype(array.dtype), array.shape if with_shape else None)


def _seeded(skeleton: Skeleton, opset: int) -> Skeleton:
    def stamp(nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            seed = 1.0 if node.op_type in RANDOM else 1 if node.op_type == "Dropout" and opset >= 12 else None
            if seed and not node.domain and all(attribute.name != "seed" for attribute in node.attribute):
                node.attribute.append(helper.make_attribute("seed", seed))
            for body in subgraph_protos(node):
                stamp(body.node)

    stamp(skeleton.proto.graph.node)
    for function in skeleton.proto.functions:
        stamp(function.node)
    return skeleton
