"""The facts that go into a report, as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from onnx import TypeProto, ValueInfoProto

from optimizer.errors import OptError
from optimizer.graph import Model
from optimizer.graph.tensor import dtype_name
from optimizer.memory.dynamic import dynamic_inputs
from optimizer.ops.cost import graph_macs
from optimizer.rewrite.driver import Rewrite, Step
from optimizer.shapes.declared import is_fixed
from optimizer.targets import Target
from optimizer.targets.limits import find_violations

if TYPE_CHECKING:
    from optimizer.memory.plan import Plan
    from optimizer.memory.planner import Peak

Report: TypeAlias = dict[str, Any]

FORMAT = 1
_UNKNOWN_FIGURES = dict.fromkeys(
    ("nodes", "bytes", "peak_activation_bytes", "peak_activation_bytes_at_least", "macs", "opset", "ops")
)


def blank_report(model: str | None) -> Report:
    """Every key is there from the start, so that a report of a failure reads like any other."""
    return {
        "format": FORMAT,
        "model": model,
        "output": None,
        "data_file": None,
        "left_data_files": [],
        "target": None,
        "exit_code": 0,
        "error": None,
        "changed": None,
        "before": dict(_UNKNOWN_FIGURES),
        "after": dict(_UNKNOWN_FIGURES),
        "passes": [],
        "rewrites": [],
        "violations": [],
        "memory": None,
        "hints": [],
        "warnings": [],
        "verification": _not_verified(),
        "deployment": None,
    }


def blank_comparison(models: Sequence[str | None]) -> Report:
    return {"format": FORMAT, "models": list(models), "exit_code": 0, "error": None, "verification": _not_verified()}


def failed(report: Report, error: OptError) -> Report:
    return report | {"exit_code": error.exit_code, "error": str(error)}


def _not_verified() -> Report:
    return {"verdict": "skipped", "message": "", "outputs": []}


def figures(model: Model, size: int, target: Target, plan: Plan | None = None) -> Report:
    peak = None if plan is None and dynamic_inputs(model) else _peak(model, target, plan)
    ops = Counter(node.op for node in model.graph.walk() if node.op != "Constant")
    return {
        "nodes": ops.total(),
        "bytes": size,
        "peak_activation_bytes": peak.bytes if peak and peak.is_whole else None,
        "peak_activation_bytes_at_least": peak.bytes if peak else None,
        "macs": graph_macs(model.graph),
        "opset": model.opset,
        "ops": dict(sorted(ops.items(), key=lambda entry: (-entry[1], entry[0]))),
    }


def _peak(model: Model, target: Target, plan: Plan | None) -> Peak | None:
    from optimizer.memory.planner import Peak, estimate_peak

    return Peak(plan.peak_bytes, not plan.uncounted) if plan else estimate_peak(model, target)


def describe_passes(steps: Sequence[Step]) -> list[Report]:
    return [
        {
            "name": step.definition.name,
            "lossy": step.definition.lossy,
            "applied": step.applied,
            "missed": [miss._asdict() for miss in step.missed],
            "figures": step.figures,
        }
        for step in steps
    ]


def describe_rewrites(log: Sequence[Rewrite]) -> list[Report]:
    return [
        {
            "pass": rewrite.pass_name,
            "rule": rewrite.rule,
            "node": rewrite.node,
            "note": rewrite.note,
            "removed": len(rewrite.removed),
            "added": len(rewrite.added),
        }
        for rewrite in log
    ]


def describe_violations(model: Model, target: Target) -> list[Report]:
    return [violation._asdict() for violation in find_violations(model, target)]


def describe_plan(plan: Plan) -> Report:
    return {
        "peak_bytes": plan.peak_bytes,
        "peak_is_at_least": bool(plan.uncounted),
        "lower_bound": plan.lower_bound,
        "regions": {name: region.size for name, region in plan.regions.items()},
        "copied_bytes": plan.bytes_copied,
        "saved_bytes": plan.bytes_saved,
        "copies": [copy._asdict() for copy in plan.copies],
        "unplanned": [name for name, _ in plan.unplanned],
        "uncounted": [name for name, _ in plan.uncounted],
        "executed": False,
    }


def describe_port(info: ValueInfoProto) -> Report:
    """A graph input or output as it is declared. A dimension is a size, a name or None."""
    tensor = info.type.tensor_type
    shape = [dim.dim_value if is_fixed(dim) else dim.dim_param or None for dim in tensor.shape.dim]
    return {"name": info.name, "type": _type_name(info.type), "shape": shape if tensor.HasField("shape") else None}


def _type_name(proto: TypeProto) -> str:
    kind = proto.WhichOneof("value") or "unknown"
    if kind == "tensor_type":
        return dtype_name(proto.tensor_type.elem_type)
    if kind in ("sequence_type", "optional_type"):
        return f"{kind.removesuffix('_type')} of {_type_name(getattr(proto, kind).elem_type)}"
    return kind.removesuffix("_type").replace("_", " ")
