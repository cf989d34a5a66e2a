"""Running a model whose opset is newer than the runtime's. Most ops are the same in both."""

from optimizer.graph.proto.functions import all_node_protos
from optimizer.graph.proto.write import Skeleton
from optimizer.graph.schemas import STANDARD_DOMAINS, find_schema


def relabelled(model: Skeleton, opset: int, same_ops_only: bool) -> Skeleton:
    """The model, declaring at most `opset`. With `same_ops_only`, only if none of its ops was revised since."""
    declared = max((entry.version for entry in model.proto.opset_import if entry.domain in STANDARD_DOMAINS), default=0)
    if declared <= opset:
        return model
    ops = {node.op_type for node in all_node_protos(model.proto) if node.domain in STANDARD_DOMAINS}
    if same_ops_only and any((schema := find_schema(op, declared)) and schema.since_version > opset for op in ops):
        return model
    copy = model.copy()
    for imports in (copy.proto.opset_import, *(function.opset_import for function in copy.proto.functions)):
        for entry in imports:
            if entry.domain in STANDARD_DOMAINS:
                entry.version = min(entry.version, opset)
    return copy
