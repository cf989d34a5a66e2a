"""What a target has against a node's op, form, rank or opset."""

from collections.abc import Collection

from optimizer.graph import Node, Refusal
from optimizer.ops.traits import RESHAPES
from optimizer.targets.forms import FORMS, forms_of
from optimizer.targets.myriad import myriad_refusals
from optimizer.targets.target import Target

RANK = "rank"
"""Starts the key of an objection to a rank."""


def unwanted(node: Node, names: Collection[str]) -> list[str]:
    """Those of these ops and forms that the node is."""
    return [node.op] * (node.op in names) + list(forms_of(node, names))


def described(name: str) -> str:
    return FORMS[name].description if name in FORMS else name


def lacks(node: Node, target: Target) -> dict[str, str]:
    """The limits that the node breaks. Each reason has a key, which other nodes with the same fault share."""
    limits = target.limits
    if node.op == "Constant":
        return {}
    missing = unwanted(node, limits.forbidden_ops)
    if limits.allowed_ops is not None and node.op not in limits.allowed_ops:
        missing = [node.op]
    found = {name: f"the target has no {described(name)}" for name in missing}
    if limits.myriad_exceptions and not missing:
        found |= {kind: f"the compiler takes no {kind}" for kind in myriad_refusals(node)}
    if limits.max_rank and (rank := _highest_rank(node)) > limits.max_rank:
        key = RANK if node.op in RESHAPES else f"{RANK} of {node.op}"
        found[key] = f"it has a tensor of rank {rank}, above the limit of {limits.max_rank}"
    if not missing and (reason := _opset_obstacle(node, target)):
        found[f"opset of {node.op}"] = reason
    return found


def _opset_obstacle(node: Node, target: Target) -> str | None:
    if (opset := target.newest_opset) is None or opset >= node.opset:
        return None
    from optimizer.edits.opset.nodes import rehearse_conversion
    from optimizer.runtime.onnxruntime.kernels import require_kernel_at

    try:
        require_kernel_at(node, opset)
        is_misread = rehearse_conversion(node, opset) and opset != target.opset  # or else it will be converted
    except Refusal as refusal:
        return f"it cannot go to opset {opset}: {refusal.reason}"
    return f"it is written in another way at opset {opset}, the target's newest" if is_misread else None


def _highest_rank(node: Node) -> int:
    return max((value.rank or 0 for value in (*node.inputs, *node.outputs) if value), default=0)
