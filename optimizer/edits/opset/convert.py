"""Converting a whole model: its graphs, its functions and its header."""

import re
from collections.abc import Callable, Mapping
from copy import deepcopy

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper

from optimizer.edits.opset.ir_version import oldest_ir_version
from optimizer.edits.opset.nodes import convert_node
from optimizer.errors import UsageError
from optimizer.graph import Graph, Node, Refusal
from optimizer.graph.ir import standard_opset
from optimizer.graph.proto.read import remove_where
from optimizer.graph.proto.write import Skeleton
from optimizer.graph.schemas import STANDARD_DOMAINS, allowed_types, find_schema, tensor_type
from optimizer.io.load import build_model

_Vetting = Callable[[Node, int], None]

OLDEST_OPSET = 7
"""onnxruntime runs nothing older, and broadcasting worked in another way."""


def convert_opset(
    skeleton: Skeleton,
    version: int,
    vet: _Vetting = lambda node, version: None,
    excuses: Mapping[str, str] | None = None,
) -> Skeleton:
    """A copy of the model at another version of the standard domain.

    `vet` may refuse to take a node there. `excuses` say, by a node's label, why it was not spelt out beforehand.
    """
    newest, own = defs.onnx_opset_version(), standard_opset(skeleton.proto)
    if not OLDEST_OPSET <= version <= newest:
        raise UsageError(f"cannot convert to opset {version}; choose one from {OLDEST_OPSET} to {newest}")
    if own == version:
        return skeleton
    if own > newest:
        raise UsageError(f"cannot convert from opset {own}; the installed onnx knows up to {newest}")
    if skeleton.proto.training_info:
        raise UsageError("cannot change the opset of a model that has training_info")
    proto = _copy_without_functions(skeleton.proto)
    model = build_model(Skeleton(proto, skeleton.blobs))
    gains_initializers = False
    for graph in reversed(list(model.graph.graphs())):  # inner ones first, since a converted node copies its subgraphs
        gains_initializers |= _convert_graph(graph, version, vet, excuses or {})
        _forget_placeholder_sizes(graph.proto, proto.graph)
    _set_versions(proto, version, gains_initializers)
    if version < own:
        proto.ir_version = min(proto.ir_version, oldest_ir_version(proto, model))
    return Skeleton(proto, skeleton.blobs)


def _copy_without_functions(source: ModelProto) -> ModelProto:
    if not source.functions:
        return deepcopy(source)
    from optimizer.edits.opset.functions import inlined

    return inlined(source)


def _convert_graph(graph: Graph, version: int, vet: _Vetting, excuses: Mapping[str, str]) -> bool:
    """Returns whether the graph has gained initializers."""
    nodes: list[NodeProto] = []
    is_changed = False
    for node in graph.members:
        try:
            vet(node, version)
            converted = convert_node(node, version)
        except Refusal as refusal:
            raise UsageError(
                f"cannot convert {node.op} node '{node.label}' from opset {node.opset} to {version}: {refusal.reason}"
                + (f". It cannot be spelt in other ops: {excuses[node.label]}" if node.label in excuses else "")
            ) from None
        is_changed |= converted is not None
        nodes += converted or [node.proto]
    tensors = {node.output[0]: tensor for node in nodes if (tensor := _unfit_constant(node, version)) is not None}
    for name, tensor in tensors.items():
        graph.proto.initializer.append(tensor)
        graph.proto.initializer[-1].name = name
    if is_changed or tensors:
        rebuilt = GraphProto(node=[node for node in nodes if not node.output or node.output[0] not in tensors])
        graph.proto.ClearField("node")
        graph.proto.node.extend(rebuilt.node)
    return bool(tensors)


def _unfit_constant(node: NodeProto, version: int) -> TensorProto | None:
    """The tensor of a Constant whose type that op lacks in the opset, as it lacks integers before opset 9."""
    if node.op_type != "Constant" or node.domain not in STANDARD_DOMAINS or node.attribute[0].name != "value":
        return None
    schema, tensor = find_schema("Constant", version), node.attribute[0].t
    return None if schema and tensor_type(tensor.data_type) in allowed_types(schema, "T") else tensor


def _forget_placeholder_sizes(graph: GraphProto, main: GraphProto) -> None:
    """Inference at the old opset made up names for inner sizes. They steer onnxruntime to slower fused kernels."""
    interface = {dim.dim_param for info in (*main.input, *main.output) for dim in info.type.tensor_type.shape.dim}
    for info in graph.value_info:
        for dim in info.type.tensor_type.shape.dim:
            if re.fullmatch(r"unk__\d+", dim.dim_param) and dim.dim_param not in interface:
                dim.ClearField("dim_param")


def _set_versions(proto: ModelProto, version: int, gains_initializers: bool) -> None:
    entries = [entry for entry in proto.opset_import if entry.domain in STANDARD_DOMAINS]
    for entry in entries or [proto.opset_import.add(domain="")]:
        entry.version = version
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", version)], ignore_unknown=True)
    if gains_initializers:
        needed = max(needed, 4)
    if proto.ir_version < 4 <= needed:
        # From IR version 4 on, an initializer that is listed as an input is no longer a constant.
        constants = {tensor.name for tensor in proto.graph.initializer}
        remove_where(proto.graph.input, lambda info: info.name in constants)
    proto.ir_version = max(proto.ir_version, needed)
