"""Converting one node to another opset."""

from functools import cache

from onnx import NodeProto, defs

from optimizer.edits.opset import adapters, before_7, indexing, windows  # noqa: F401 (they fill ADAPTERS)
from optimizer.edits.opset.draft import ADAPTERS, Draft
from optimizer.edits.opset.revisions import is_plain
from optimizer.edits.opset.signature import check_types, fit_signature
from optimizer.graph import Node, require
from optimizer.graph.schemas import STANDARDIZED, attribute_defaults, attribute_types, find_schema


def convert_node(node: Node, version: int) -> list[NodeProto] | None:
    """The nodes that stand for this one at another opset, or None if it stays as it is. It needs inferred shapes."""
    draft = _converted(node, version, False)
    return draft.nodes() if draft and draft.is_changed else None


def rehearse_conversion(node: Node, version: int) -> bool:
    """Whether a reader of that opset would take the node for another. Refuses as `convert_node` does."""
    draft = _converted(node, version, True)
    return draft is not None and draft.reads_differently


def _converted(node: Node, version: int, rehearses: bool) -> Draft | None:
    old, new = find_schema(node.op, node.opset), find_schema(node.op, version)
    if (old and old.since_version) == (new and new.since_version):
        return None
    require(new, "that opset has no such op")
    require(old or node.op in STANDARDIZED, "it is a custom op, and would become the standard op of that name")
    draft = Draft(node, version, rehearses)
    if old is None:
        draft.opset = STANDARDIZED[node.op]
    while revision := _next_revision(draft.op, draft.opset, version):
        _cross(draft, revision)
    new = find_schema(draft.op, version)
    assert new is not None
    fit_signature(draft, new)
    if draft.op != "Constant":  # one of a type that the opset lacks becomes an initializer
        check_types(draft, old, new)
    return draft


@cache
def revisions_of(op: str) -> list[int]:
    """The opsets that changed an op after the one that brought it in."""
    schemas = (find_schema(op, opset) for opset in range(1, defs.onnx_opset_version() + 1))
    return sorted({schema.since_version for schema in schemas if schema})[1:]


def _next_revision(op: str, opset: int, target: int) -> int | None:
    if opset < target:
        return min((each for each in revisions_of(op) if opset < each <= target), default=None)
    return max((each for each in revisions_of(op) if target < each <= opset), default=None)


def _cross(draft: Draft, revision: int) -> None:
    draft.opset, draft.next_opset = (revision - 1, revision) if draft.rises else (revision, revision - 1)
    is_known = (draft.op, revision) in ADAPTERS or is_plain(draft.op, revision)
    require(is_known, f"opset {revision} changed that op in a way that opt does not know")
    for adapt in ADAPTERS.get((draft.op, revision), ()):
        adapt(draft)
    if not draft.rises:
        for name in sorted(attribute_types(draft.op, revision).keys() - attribute_types(draft.op, revision - 1)):
            is_default = draft.attr(name) == attribute_defaults(draft.op, revision).get(name)
            require(is_default, f"it has no attribute '{name}' there")
            draft.set(name, None)
    draft.opset = draft.next_opset
