"""Making a memory plan, and checking it statically."""

from typing import NamedTuple

from optimizer.errors import OptError, UsageError
from optimizer.graph import Model
from optimizer.memory.allocator import DEFAULT_STEPS
from optimizer.memory.check import check_plan
from optimizer.memory.dynamic import dynamic_inputs
from optimizer.memory.plan import Plan, uncounted_tensors
from optimizer.memory.record import views_for
from optimizer.memory.regions import place_roots
from optimizer.targets.target import Target


class Peak(NamedTuple):
    bytes: int
    is_whole: bool
    """If not, the size of some intermediate is unknown, and the true peak is at least `bytes`."""


def plan_memory(model: Model, target: Target, steps: int = DEFAULT_STEPS) -> Plan:
    """Plan the model as it is, and check the plan statically. `steps` bounds the allocator's search."""
    if problem := dynamic_inputs(model):
        raise UsageError(f"cannot plan memory: {problem}")
    views = views_for(model, target)
    plan = Plan(views, place_roots(views, steps))
    check_plan(plan)
    return plan


def estimate_peak(model: Model, target: Target) -> Peak | None:
    """A plan's peak by the greedy allocator alone, or None if the model cannot be planned."""
    if dynamic_inputs(model):
        return None
    try:
        views = views_for(model, target)
        return Peak(place_roots(views, steps=0).peak_bytes, not uncounted_tensors(views))
    except (OptError, ArithmeticError, LookupError, ValueError):
        # Absurd sizes or attributes are for loading and verification to report, not for a figure in the summary.
        return None
