"""A static memory plan: an address for every tensor that the model computes."""

from __future__ import annotations

from typing import Any, NamedTuple

from optimizer.errors import OptError, UsageError
from optimizer.graph import Model, Value
from optimizer.memory.allocator import DEFAULT_STEPS
from optimizer.memory.check import check_plan
from optimizer.memory.layout import Ints
from optimizer.memory.load import Load
from optimizer.memory.record import views_for
from optimizer.memory.regions import SCRATCH_REGIONS, Placement, place_roots
from optimizer.memory.views import Views
from optimizer.targets import Target


class Address(NamedTuple):
    region: str
    offset: int
    strides: Ints
    root: Value


class Copy(NamedTuple):
    node: str
    bytes: int
    reason: str


class Plan:
    def __init__(self, views: Views, placement: Placement) -> None:
        self.target = views.target
        self.views = views
        self.roots, self.regions, self.state = placement
        self.tensors: dict[Value, Address] = {}
        for value, (owner, offset, strides) in views.locate_all().items():
            root = self.roots[owner]
            self.tensors[value] = Address(root.region, root.offset + offset, strides, owner)
        self.peak_bytes = placement.peak_bytes
        """The size of the regions that hold intermediates, together."""
        self.lower_bound = placement.lower_bound
        """What `peak_bytes` would be without any gap between buffers."""
        self.unplanned = [(value.name, reason) for value, reason in views.lifetimes.unplanned.items()]
        self.copies = [Copy(node.label, size, reason) for node, size, reason in views.remaining_copies()]
        figures = views.figures()
        self.bytes_copied, self.bytes_saved = figures["bytes_copied"], figures["bytes_saved"]

    def to_json(self) -> dict[str, Any]:
        """The content of a plan file."""
        from optimizer.memory.plan_file import plan_to_json

        return plan_to_json(self)

    def timeline(self) -> dict[str, Any]:
        """The intermediates' buffers, and the bytes that they take at each step."""
        steps = self.views.lifetimes.steps
        roots = [root for root in self.roots.values() if root.region in SCRATCH_REGIONS]
        load = Load(len(steps), ((root.first, root.last, root.size) for root in roots)).bytes.tolist()
        return {
            "steps": [
                {"node": node.label, "op": node.op, "live_bytes": live} for node, live in zip(steps, load, strict=False)
            ],
            "buffers": [
                {"name": root.value.name}
                | {field: getattr(root, field) for field in ("region", "offset", "size", "first", "last")}
                for root in roots
            ],
        }


def plan_memory(model: Model, target: Target, steps: int = DEFAULT_STEPS) -> Plan:
    """Plan the model as it is, and check the plan statically. `steps` bounds the allocator's search."""
    if problem := dynamic_inputs(model):
        raise UsageError(f"cannot plan memory: {problem}")
    views = views_for(model, target)
    plan = Plan(views, place_roots(views, steps))
    check_plan(plan)
    return plan


def peak_activation_bytes(model: Model, target: Target) -> int | None:
    """A plan's `peak_bytes` by the greedy allocator alone, or None if the size of an intermediate is not known."""
    if dynamic_inputs(model):
        return None
    try:
        views = views_for(model, target)
        if any(value not in views.external for value in views.lifetimes.unplanned):
            return None
        return place_roots(views, steps=0).peak_bytes
    except (OptError, ArithmeticError, LookupError, ValueError):
        # Absurd sizes or attributes are for loading and verification to report, not for a figure in the summary.
        return None


def dynamic_inputs(model: Model) -> str | None:
    """What is open about the inputs' shapes, and the options that would fix it."""
    names: dict[str, None] = {}
    unnamed = []
    for value in model.graph.required_inputs:
        if value.container is not None or value.static_shape is not None:
            continue
        if value.shape is None:
            unnamed.append((f"the shape of input '{value.name}'", f"--input-shape {value.name}:SIZE,SIZE,..."))
            continue
        declared = model.graph.inputs[value].type.tensor_type.shape.dim
        axes = []
        for axis, (dim, info) in enumerate(zip(value.shape, declared, strict=False)):
            if not isinstance(dim, int):
                if info.dim_param in ("", "?"):
                    axes.append(str(axis))
                else:
                    names[info.dim_param] = None
        if axes:
            sizes = ",".join(str(dim) if isinstance(dim, int) else "SIZE" for dim in value.shape)
            unnamed.append((f"axis {', '.join(axes)} of input '{value.name}'", f"--input-shape {value.name}:{sizes}"))
    fixes = [(f"dimension '{name}'", f"--dim {name}=SIZE") for name in names] + unnamed
    if not fixes:
        return None
    subjects, options = zip(*fixes, strict=True)
    return f"{' and '.join(subjects)} {'is' if len(fixes) == 1 else 'are'} dynamic; pass {' '.join(options)}"
