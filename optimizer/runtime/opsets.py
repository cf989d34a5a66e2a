"""Running a model whose opset is newer than the runtime's. Most ops are the same in both."""

from onnx import ModelProto

from optimizer.graph.proto.read import nested_node_protos
from optimizer.graph.proto.write import Skeleton
from optimizer.graph.schemas import find_schema

_STANDARD = ("", "ai.onnx")


def relabelled(model: Skeleton, opset: int, same_ops_only: bool) -> Skeleton:
    """The model, declaring at most `opset`. With `same_ops_only`, only if none of its ops was revised since."""
    declared = max((entry.version for entry in model.proto.opset_import if entry.domain in _STANDARD), default=0)
    if declared <= opset:
        return model
    bodies = [model.proto.graph.node, *(function.node for function in model.proto.functions)]
    ops = {node.op_type for body in bodies for node in nested_node_protos(body) if node.domain in _STANDARD}
    if same_ops_only and any((schema := find_schema(op, declared)) and schema.since_version > opset for op in ops):
        return model
    copy = ModelProto()
    copy.CopyFrom(model.proto)
    for imports in (copy.opset_import, *(function.opset_import for function in copy.functions)):
        for entry in imports:
            if entry.domain in _STANDARD:
                entry.version = min(entry.version, opset)
    return Skeleton(copy, model.blobs)
