"""Converting a model to another opset.

onnx's version converter rebuilds the whole model and loses or rejects much of it, so it is given one node at a time,
and only those nodes whose op changed between the two opsets.
"""

from onnx import GraphProto, ModelProto, NodeProto, defs, helper

from optimizer.edits.opset_nodes import NodeConverter
from optimizer.errors import Refusal, UsageError
from optimizer.graph import Graph, Node
from optimizer.graph.from_proto import model_from_proto
from optimizer.graph.to_proto import Skeleton
from optimizer.graph.validate import validate

OLDEST_OPSET = 7
"""onnxruntime runs nothing older, and broadcasting worked in another way."""

_STANDARD_DOMAINS = ("", "ai.onnx")


def convert_opset(skeleton: Skeleton, version: int) -> Skeleton:
    """The same model at another version of the standard domain. The given skeleton is not changed."""
    newest = defs.onnx_opset_version()
    if not OLDEST_OPSET <= version <= newest:
        raise UsageError(f"cannot convert to opset {version}; choose one from {OLDEST_OPSET} to {newest}")
    if [entry.version for entry in skeleton.proto.opset_import if entry.domain in _STANDARD_DOMAINS] == [version]:
        return skeleton
    proto = _copy_without_functions(skeleton.proto)
    model = model_from_proto(proto, skeleton.blobs)
    validate(model)
    converter = NodeConverter(model, version)
    # Every node is converted before any is replaced, since the IR points into the protobuf.
    converted = [(graph, _converted_nodes(graph, converter)) for graph in model.graph.graphs()]
    for graph, replacements in reversed(converted):
        _replace_nodes(graph, replacements)
        _forget_placeholder_sizes(graph.proto, proto.graph)
    _set_versions(proto, version)
    return Skeleton(proto, skeleton.blobs)


def _copy_without_functions(source: ModelProto) -> ModelProto:
    """A function's attributes and types are known only where it is called, so its body is converted there."""
    if not source.functions:
        copy = ModelProto()
        copy.CopyFrom(source)
        return copy
    from onnx.inliner import inline_local_functions

    try:
        inlined = inline_local_functions(source, convert_version=True)
    except Exception as error:  # the C++ side raises several unrelated types
        raise UsageError(f"cannot change the opset, as the model's functions cannot be inlined: {error}") from error
    imported = {entry.domain for entry in inlined.opset_import}
    for entry in (entry for function in source.functions for entry in function.opset_import):
        if entry.domain not in imported:
            imported.add(entry.domain)
            inlined.opset_import.append(entry)
    return inlined


def _converted_nodes(graph: Graph, converter: NodeConverter) -> dict[Node, list[NodeProto]]:
    replacements = {}
    for node in graph.members:
        try:
            if (nodes := converter.convert(node)) is not None:
                replacements[node] = nodes
        except Refusal as refusal:
            raise UsageError(
                f"cannot convert {node.op} node '{node.label}' from opset {node.opset} to {converter.version}: "
                f"{refusal.reason}"
            ) from None
    return replacements


def _replace_nodes(graph: Graph, replacements: dict[Node, list[NodeProto]]) -> None:
    if replacements:
        rebuilt = GraphProto(node=[each for node in graph.members for each in replacements.get(node, [node.proto])])
        graph.proto.ClearField("node")
        graph.proto.node.extend(rebuilt.node)


def _forget_placeholder_sizes(graph: GraphProto, main: GraphProto) -> None:
    """Inference at the old opset made up names for inner sizes. They steer onnxruntime to slower fused kernels."""
    interface = {dim.dim_param for info in (*main.input, *main.output) for dim in info.type.tensor_type.shape.dim}
    for info in graph.value_info:
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param.startswith("unk__") and dim.dim_param not in interface:
                dim.ClearField("dim_param")


def _set_versions(proto: ModelProto, version: int) -> None:
    entries = [entry for entry in proto.opset_import if entry.domain in _STANDARD_DOMAINS]
    for entry in entries or [proto.opset_import.add(domain="")]:
        entry.version = version
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", version)], ignore_unknown=True)
    if proto.ir_version < 4 <= needed:
        # From IR version 4 on, an initializer that is listed as an input is no longer a constant.
        constants = {tensor.name for tensor in proto.graph.initializer}
        for index in reversed(range(len(proto.graph.input))):
            if proto.graph.input[index].name in constants:
                del proto.graph.input[index]
    proto.ir_version = max(proto.ir_version, needed)
