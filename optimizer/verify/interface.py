"""What must hold of a model apart from what it computes: its interface, and onnx's checker."""

from collections.abc import Collection
from copy import deepcopy
from typing import NamedTuple

from onnx import IR_VERSION, ModelProto, NodeProto, ValueInfoProto, checker, defs, helper, shape_inference

from optimizer.graph.proto.functions import all_node_protos, custom_nodes_of
from optimizer.graph.proto.read import initializer_names
from optimizer.graph.schemas import STANDARD_DOMAINS
from optimizer.runtime.errors import RunError

_CUSTOM_DOMAIN = "opt.custom"


class InterfaceChange(NamedTuple):
    text: str
    breaks_callers: bool
    """False for what no run can show: order, names of dimensions, the declared shape of an output."""
    is_size: bool = False
    """Whether only the sizes differ, so that both may still run on given inputs."""


def declared_inputs(proto: ModelProto) -> dict[str, ValueInfoProto]:
    """Before IR version 4, initializers were listed as inputs without being part of the interface."""
    weights = {tensor.name for tensor in proto.graph.initializer} if proto.ir_version < 4 else ()
    return {info.name: info for info in proto.graph.input if info.name not in weights}


def interface_changes(first: ModelProto, second: ModelProto, corrected: Collection[str] = ()) -> list[InterfaceChange]:
    """The outputs named in `corrected` may declare another shape."""
    optional = initializer_names(first.graph), initializer_names(second.graph)
    inputs = declared_inputs(first), declared_inputs(second)
    outputs = [{info.name: info for info in proto.graph.output} for proto in (first, second)]
    changes = [
        InterfaceChange(f"input '{name}' has a default in only one model", True)
        for name in inputs[0]
        if name in inputs[1] and (name in optional[0]) != (name in optional[1])
    ]
    for role, (before, after) in (("input", inputs), ("output", outputs)):
        for name in before | after:
            if name not in before or name not in after:
                side = int(name in after)
                text = f"{role} '{name}' is only in the {('first', 'second')[side]} model"
                changes.append(InterfaceChange(text, role == "output" or name not in optional[side]))
            elif before[name].type != after[name].type:
                text = f"{role} '{name}' is {_describe(before[name])}, then {_describe(after[name])}"
                old, new = _essence(before[name], role), _essence(after[name], role)
                if old != new or role == "input" or name not in corrected:
                    changes.append(InterfaceChange(text, old != new, is_size=old[:2] == new[:2]))
        if before.keys() == after.keys() and list(before) != list(after):
            changes.append(InterfaceChange(f"the {role}s are in another order", False))
    return changes


def _describe(info: ValueInfoProto) -> str:
    if info.type.HasField("tensor_type"):
        return f"[{helper.printable_type(info.type)}]"
    return "{" + " ".join(str(info.type).split()) + "}"


def _essence(info: ValueInfoProto, role: str) -> tuple[object, ...]:
    tensor = info.type.tensor_type
    sizes = [max(dim.dim_value, 0) for dim in tensor.shape.dim] if role == "input" else None
    return info.type.WhichOneof("value"), tensor.elem_type, sizes


def is_invalid(model: ModelProto, refusal: RunError) -> bool:
    """Whether the model is to blame for onnxruntime's `refusal` to load it, or a part of it."""
    is_too_new = model.ir_version > IR_VERSION or any(
        entry.domain in STANDARD_DOMAINS and entry.version > defs.onnx_opset_version() for entry in model.opset_import
    )
    if is_too_new or refusal.blame == "runtime":
        return False
    return refusal.blame == "model" or bool(_violation(_checkable(model), True))


def _checkable(model: ModelProto) -> bytes:
    """The model with its custom ops in a domain that it imports. The checker allows none in the default domain."""
    imported = {entry.domain for entry in model.opset_import} - {*STANDARD_DOMAINS, "ai.onnx.ml"}

    def misplaced(proto: ModelProto) -> list[NodeProto]:
        return [node for node in custom_nodes_of(proto) if node.domain not in imported]

    if not misplaced(model):
        return model.SerializeToString()
    copy = deepcopy(model)
    for node in misplaced(copy):
        node.domain = _CUSTOM_DOMAIN
    for imports in (copy.opset_import, *(function.opset_import for function in copy.functions)):
        imports.add(domain=_CUSTOM_DOMAIN, version=1)
    return copy.SerializeToString()


def new_violation(original: ModelProto, result: ModelProto) -> str | None:
    """What onnx's checker finds in the result, at a level of checking that the original passes."""
    serialized = result.SerializeToString()
    if _violation(serialized, True) is None:
        return None
    before, after = _checkable(original), _checkable(result)
    for full in (True, False):
        if (violation := _violation(after, full)) is None:
            break
        if _violation(before, full) is None:
            return violation
    known = _faulty_ops(original)  # the checker stops at the first fault, so each node is checked alone
    return next((fault for op, fault in _faulty_ops(result).items() if op not in known), None)


def _violation(model: bytes, full: bool) -> str | None:
    try:
        checker.check_model(model, full_check=full)
    except (checker.ValidationError, shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return " ".join(str(error).split())[:400]
    return None


def _faulty_ops(model: ModelProto) -> dict[str, str]:
    context = checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = {entry.domain: entry.version for entry in model.opset_import}
    faults: dict[str, str] = {}
    for node in all_node_protos(model):
        if not any(attribute.HasField("g") for attribute in node.attribute):
            try:
                checker.check_node(node, context)
            except (checker.ValidationError, ValueError) as error:
                faults.setdefault(node.op_type, " ".join(str(error).split())[:400])
    return faults
